"""The capabilities that one part of a run may need, and another may offer."""

WHOLE_GRADIENTS = "whole_gradients"
"""Each gradient reaches the optimizer in its own shape, not as a flat slice."""
PHASES = "phases"
"""The set of trainable parameters may change during the run."""
WHOLE_LAYERS = "whole_layers"
"""While a layer runs, all its weights are gathered, and not only those of the module that is being called."""
QUANTIZED_WEIGHTS = "quantized_weights"
"""The engine can hold quantized weights."""
PURE_BF16 = "pure_bf16"
"""Training works without fp32 master weights."""
ONE_PROCESS = "one_process"
"""The run has a single process, and nothing is sharded."""
UNSCALED_LOSS = "unscaled_loss"
"""The loss is not scaled, as it is for fp16."""
FROZEN_BASE = "frozen_base"
"""The model's own linear layers do not train."""
EXACT_BASE = "exact_base"
"""The base model's weights are not quantized."""
QUANTIZED_BASE = "quantized_base"
"""The base model's weights are quantized."""
KEPT_BUFFERS = "kept_buffers"
"""The engine leaves each buffer in its own dtype."""
UNSHARDED = "unsharded"
"""Every rank holds all the weights, gradients and optimizer state."""
FIXED_TRAINABLE_SET = "fixed_trainable_set"
"""The same parameters train throughout the run."""
FREED_OPTIMIZER_STATE = "freed_moments"
"""The optimizer state of a parameter that stops training can be freed."""
ADAM = "adam"
"""The optimizer is a variant of Adam."""
ADAPTIVE = "adaptive"
"""The optimizer divides by an estimate of the second moment, as Adam and Adafactor do."""
PLAIN_OPTIMIZER_STATE = "plain_moments"
"""The optimizer state is Adam's, in the shape and the dtype of each weight."""
EVERY_WEIGHT = "every_weight"
"""Every weight of the language model trains, so a checkpoint holds all of it."""
UNCOMPILED = "uncompiled"
"""The model is not compiled."""
ONE_FORWARD = "one_forward"
"""There is no gradient checkpointing, so no layer runs again in the backward pass."""

# The fix for each capability that follows from a key, and not from the choice of a group.
FIXES = {
    ONE_PROCESS: "Use engine=ddp with one process",
    UNSCALED_LOSS: "Use train.precision=bf16 or fp32",
    EXACT_BASE: "Remove model.quantization.bits",
    QUANTIZED_BASE: "Set model.quantization.bits=4",
    FIXED_TRAINABLE_SET: "Use a method that trains the same weights throughout, or optimizer=adamw",
    EVERY_WEIGHT: "Use method=full, or another that trains every weight",
    UNCOMPILED: "Remove train.compile",
    ONE_FORWARD: "Remove train.gradient_checkpointing",
}
