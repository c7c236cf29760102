# A hybrid mixture of experts. On a GPU, run `pip install mamba-ssm causal-conv1d`.
name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
