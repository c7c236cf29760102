# @package _global_
# A few steps on a few rows: does this model train on this data at all?
defaults:
  - override /logger: none

data:
  max_examples: 16
train:
  batch_size: 4
  max_steps: 4
