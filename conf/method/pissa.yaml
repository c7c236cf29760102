# LoRA that starts from each weight's largest singular vectors.
name: lora
pissa: true
