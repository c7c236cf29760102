# Gradient descent, with optimizer.momentum if set.
name: sgd
