"""The `grpo` stage, and the objectives that its presets combine."""
