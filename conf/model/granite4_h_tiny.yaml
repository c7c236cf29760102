# A hybrid mixture of experts. On a GPU, run `pip install mamba-ssm causal-conv1d`.
name: ibm-granite/granite-4.0-h-tiny
