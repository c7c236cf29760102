# Event files for TensorBoard, in the run's tensorboard/.
name: tensorboard
