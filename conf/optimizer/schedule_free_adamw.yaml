# Schedule-free AdamW, which averages the weights in place of decaying the learning rate. The average is what is saved.
defaults:
  - override /schedule@_global_.schedule: constant
_target_: schedulefree.AdamWScheduleFree
update_scope: element
betas: [0.9, 0.999]
lr_scale: 3
