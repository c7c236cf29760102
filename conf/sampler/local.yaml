# Samples in the training process, from the weights that are being trained.
name: local
