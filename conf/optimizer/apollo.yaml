# APOLLO: Adam's scale for each channel, estimated in a random subspace. Its library is licensed CC BY-NC.
_target_: apollo_torch.APOLLOAdamW
update_scope: tensor
matrix_options:
  rank: 256
  proj: random
  proj_type: std
  scale_type: channel
  scale: 1
  update_proj_gap: 200
