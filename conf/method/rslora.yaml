# LoRA scaled by the root of its rank, so that one rate suits all ranks.
name: lora
rslora: true
