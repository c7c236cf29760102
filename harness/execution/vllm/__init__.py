"""`sampler=vllm`, which samples on a vLLM server over HTTP."""
