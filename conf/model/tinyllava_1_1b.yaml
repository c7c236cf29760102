# @package _global_
# The parts of TinyLLaVA's published 1.5B model. An image takes 729 tokens.
model:
  name: TinyLlama/TinyLlama-1.1B-Chat-v1.0
  vision_tower: google/siglip-so400m-patch14-384
data:
  max_length: 2048
