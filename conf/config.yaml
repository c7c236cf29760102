# `python train.py --cfg job` prints every key with its default; docs/reference/keys.md explains them.
# A file in a group's folder names one choice and sets only what differs from those defaults.
defaults:
  - _self_
  - model: smollm2_135m
  - data: demo
  - stage: sft
  - method: lora
  - schedule: cosine
  - optimizer: adamw
  - engine: auto
  - sampler: local
  - cluster: local
  - logger: wandb
  - experiment: null
