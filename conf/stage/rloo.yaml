# RLOO: the baseline is the mean of a group's other completions, and the KL penalty is part of the reward.
name: grpo
advantage: rloo
ratio_level: sequence_sum
averaging: sequence
beta: 0.05
kl_in_reward: true
