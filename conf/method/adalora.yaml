# AdaLoRA: LoRA that prunes the least important ranks of all layers as it trains.
name: peft
type: adalora
