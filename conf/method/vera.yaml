# VeRA: two trained vectors in each layer, around random matrices that all layers share.
name: peft
type: vera
