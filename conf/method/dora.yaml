# LoRA on each weight's direction, with its rows' lengths trained apart.
name: lora
dora: true
