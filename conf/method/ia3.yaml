# IA3: a trained scale for each key, each value and each of the MLP's activations.
name: peft
type: ia3
