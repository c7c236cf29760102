"""Importing this module registers the built-in methods, optimizers and stages."""

import importlib

# Help and error messages list the choices in this order.
for package in (
    "methods",
    "methods.lora",
    "methods.peft_adapter",
    "methods.galore",
    "methods.badam",
    "methods.unfreeze",
    "methods.continual_backprop",
    "optim.imported",
    "stages.lm",
    "stages.preference",
    "stages.rl",
    "stages.rl.grpo",
    "stages.embedding",
    "stages.distill",
):
    importlib.import_module(f"harness.{package}.settings")
