# Samples on a vLLM server: the one at sampler.url, or else one that the run starts.
name: vllm
