"""LoRA and its variants: QLoRA, DoRA, rsLoRA, PiSSA, LoRA+ and LoRA-FA, with the initialisations of PEFT."""
