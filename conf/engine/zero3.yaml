# DeepSpeed: weights, gradients and optimizer state are sharded.
name: zero3
