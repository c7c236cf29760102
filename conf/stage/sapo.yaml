# SAPO: a smooth gate in place of clipping.
name: grpo
surrogate: sapo
averaging: sequence
