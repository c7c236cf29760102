# Preference pairs. stage.loss: sigmoid, hinge, ipo, kto_pair, orpo or simpo.
name: dpo
