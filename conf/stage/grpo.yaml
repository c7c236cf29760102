# Samples a group of replies to each prompt, and learns from those that stage.rewards likes best.
name: grpo
