"""Gradient checkpointing of a model's layers, with their saved inputs on the device or in CPU memory."""

from transformers import PreTrainedModel

from harness.models.introspection import get_transformers


def supports_gradient_checkpointing(lm: PreTrainedModel) -> bool:
    return all(model.supports_gradient_checkpointing for model in get_transformers(lm))


def enable_gradient_checkpointing(lm: PreTrainedModel, *, offloads: bool = False) -> None:
    """Has the backward pass run each layer again. With `offloads`, the layers' inputs wait in CPU memory until then."""
    for model in get_transformers(lm):
        model.gradient_checkpointing_enable({"use_reentrant": False}, offload=offloads)
        model.disable_input_require_grads()  # or the backward pass would continue below what trains
