# DeepSpeed: the optimizer's state is sharded.
name: zero1
