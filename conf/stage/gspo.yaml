# GSPO: one clipped probability ratio for each completion.
name: grpo
ratio_level: sequence_mean
averaging: sequence
clip: 3.0e-4
clip_high: 4.0e-4
mini_batches: 4
