# @package _global_
# LoRA on a base that is held in 4 bits.
method:
  name: lora
model:
  quantization:
    bits: 4
