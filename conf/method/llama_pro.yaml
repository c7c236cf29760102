# @package _global_
# New layers are added to the model, and only they train. Set their number with model.expand_layers.
method:
  name: freeze
  llama_pro: true
model:
  expand_layers: 2
