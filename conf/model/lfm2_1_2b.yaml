# A hybrid model. On a GPU, run `pip install causal-conv1d`.
name: LiquidAI/LFM2-1.2B
