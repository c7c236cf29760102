# The same rate throughout, after any warm-up.
name: constant
