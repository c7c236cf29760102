# Dr. GRPO: no division by a group's standard deviation, nor by a completion's length.
name: grpo
advantage: unscaled
averaging: constant
