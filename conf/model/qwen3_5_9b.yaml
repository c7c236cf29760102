# A hybrid model. On a GPU, run `pip install flash-linear-attention causal-conv1d`.
name: Qwen/Qwen3.5-9B
