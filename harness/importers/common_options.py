"""Converts the options that TRL and Axolotl both add to those of transformers."""

from collections.abc import Iterator

from harness.importers.options import ConfigChange, SourceOptions


def take_lora_targets(options: SourceOptions) -> list[str]:
    """Returns `lora_target_modules` as a value of `method.target`. To PEFT, a string is one regular expression."""
    given = options.take("lora_target_modules", list[str] | str, [])
    targets = [given] if isinstance(given, str) else given
    if any(word in target for target in targets for word in ("vision", "visual")):
        options.note("lora_target_modules", "It applies to the language model. For the rest of a VLM, set method.parts")
    return ["all"] if targets == ["all-linear"] else targets


def convert_activation_offloading(options: SourceOptions) -> Iterator[ConfigChange]:
    """Converts the offloading of activations, which here is a part of gradient checkpointing."""
    if options.take("activation_offloading", bool | str):
        yield ConfigChange("activation_offloading", {"train.offload_activations": True})
