# @package _global_
# nanoGPT's recipe for CPUs. It reports a validation loss of 1.88.
defaults:
  - override /model: nanogpt
  - override /data: shakespeare
  - override /stage: pt
  - override /method: full

data:
  max_length: 65 # 64 to read, and one more to predict
  eval_fraction: 0.1
  hold_out: last
stage:
  random_windows: true
optimizer:
  lr: 1.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
schedule:
  warmup: 100
  min_lr: 1.0e-4
train:
  batch_size: 12
  micro_batch_tokens: 768
  max_steps: 2000
  precision: fp32
  log_every: 10
  eval_every: 500
eval:
  max_new_tokens: 200
  samples:
    prompts: ["\n"]
    temperature: 0.8
