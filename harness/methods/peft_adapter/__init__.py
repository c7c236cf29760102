"""PEFT's weight adapters other than LoRA, such as VeRA, IA3, OFT and AdaLoRA."""
