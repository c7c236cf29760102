# A hybrid mixture of experts. On a GPU, run `pip install flash-linear-attention causal-conv1d`.
name: Qwen/Qwen3.5-35B-A3B
