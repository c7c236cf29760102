# LoRA-FA: LoRA with its A matrices frozen.
name: lora
freeze_a: true
