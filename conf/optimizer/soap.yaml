# SOAP: Adam in the eigenbasis of Shampoo's preconditioner. Its first step only measures the gradient.
_target_: pytorch_optimizer.SOAP
update_scope: tensor
betas: [0.95, 0.95]
precondition_frequency: 10
