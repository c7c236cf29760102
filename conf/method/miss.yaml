# MiSS: one trained matrix in each layer, which all slices of the input share.
name: peft
type: miss
