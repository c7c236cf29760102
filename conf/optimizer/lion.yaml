# Lion: the sign of the momentum. Its steps are larger than Adam's, so its learning rate is lower.
_target_: pytorch_optimizer.Lion
update_scope: element
betas: [0.9, 0.99]
lr_scale: 0.2
