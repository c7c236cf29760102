# LoRA with a higher rate for B.
name: lora
lr_ratio: 16
