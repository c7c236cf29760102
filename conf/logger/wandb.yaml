# Weights & Biases; offline where no key is set.
name: wandb
