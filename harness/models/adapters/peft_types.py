"""The adapter types of PEFT: which are supported, and why the others are not. This needs no torch."""

from typing import NamedTuple


class AdapterType(NamedTuple):
    """What the harness must know about one type, beyond PEFT's config class for it."""

    lr_scale: float = 10.0
    """The factor on the stage's default learning rate."""
    size_option: str | None = "r"
    """The option with which the number of trainable parameters grows. `method.trainable` chooses its value."""
    reads_weights: bool = False
    """Whether PEFT needs the base's weights even to create the layers."""


# An adapter that trains vectors or coefficients needs a far higher learning rate than one that trains matrices.
SUPPORTED_TYPES = {
    "adalora": AdapterType(50.0, "init_r"),
    "adamss": AdapterType(size_option=None, reads_weights=True),
    "beft": AdapterType(50.0, None),
    "boft": AdapterType(size_option=None),
    "c3a": AdapterType(100.0, None),
    "deft": AdapterType(),
    "delora": AdapterType(50.0),
    "fourierft": AdapterType(100.0, "n_frequency"),
    "frod": AdapterType(size_option=None, reads_weights=True),
    "glora": AdapterType(),
    "gralora": AdapterType(size_option=None),
    "hira": AdapterType(50.0),
    "hra": AdapterType(),
    "ia3": AdapterType(150.0, None),
    "ln_tuning": AdapterType(50.0, None),
    "loha": AdapterType(50.0),
    "lokr": AdapterType(50.0),
    "miss": AdapterType(),
    "oft": AdapterType(size_option="oft_block_size"),
    "osf": AdapterType(1.0, None),
    "paca": AdapterType(),
    "peanut": AdapterType(),
    "psoft": AdapterType(),
    "randlora": AdapterType(size_option=None),
    "road": AdapterType(50.0, None),
    "shira": AdapterType(size_option=None, reads_weights=True),
    "supertuning": AdapterType(size_option=None),
    "tinylora": AdapterType(100.0, "u"),
    "unilora": AdapterType(100.0, "theta_d_length"),
    "vblora": AdapterType(50.0),
    "vera": AdapterType(200.0),
    "waveft": AdapterType(100.0, "n_frequency"),
}

_LEARNS_PROMPTS = "it learns virtual tokens and adapts no weight, and packed sequences have no place for those"
REFUSED_TYPES = {
    "adaption_prompt": _LEARNS_PROMPTS,
    "cartridge": _LEARNS_PROMPTS,
    "cpt": _LEARNS_PROMPTS,
    "multitask_prompt_tuning": _LEARNS_PROMPTS,
    "p_tuning": _LEARNS_PROMPTS,
    "prefix_tuning": _LEARNS_PROMPTS,
    "prompt_tuning": _LEARNS_PROMPTS,
    "lily": "it averages its router over all the tokens of a micro-batch, so examples would see each other",
    "poly": "it needs a task id with each example, which the data does not carry",
    "pvera": "it samples noise in every training pass, so its gradient would depend on the micro-batches",
    "shadow": "it runs a second network outside the model's layers, with a loss and a KV cache of its own",
    "trainable_tokens": "it adapts no layer. LoRA trains the rows of untrained tokens, by method.untrained_tokens",
    "xlora": "it mixes adapters that are already trained, with a second forward pass through PEFT's own wrapper",
}
"""The reason for each type that is refused. `lora` is in neither table, since `method=lora` has it."""
