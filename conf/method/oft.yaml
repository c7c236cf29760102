# OFT: a trained block-diagonal rotation of the input of each layer.
name: peft
type: oft
