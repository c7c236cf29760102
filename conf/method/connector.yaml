# @package _global_
# In a model that sees, only the connector (or projector) trains.
method:
  name: full
  parts:
    language_model: frozen
optimizer:
  lr: 1e-3
