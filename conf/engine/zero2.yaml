# DeepSpeed: gradients and the optimizer's state are sharded.
name: zero2
