# PyTorch's FSDP2: weights, gradients and optimizer state are sharded.
name: fsdp
