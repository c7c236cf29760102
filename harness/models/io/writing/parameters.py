"""Lists the parameters that a saved model holds, so that every rank gathers the same ones."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from harness.models.adapters import pissa
from harness.models.adapters.constants import ADAPTER_PARAMETER
from harness.models.embedding.policy import EMBEDDER
from harness.models.heads.value_head import (
    VALUE_HEAD,
)
from harness.models.introspection import (
    get_untied_head_parameters,
)
from harness.models.io.writing.adapters import is_peft_adapter, to_peft_state
from harness.models.policy import Policy

GatherWeights = Callable[[Iterable[str]], Iterator[tuple[str, Tensor]]]
"""Yields the full tensor for each parameter name. Under a sharding engine, all ranks must call it."""


class SavedParameters(NamedTuple):
    """The names of the parameters that `write_model` gathers, in its order. Other ranks must gather the same."""

    head: list[str]
    """Those of a value head, or of an embedding model's modules outside its transformer."""
    main: list[str]
    """Those of the adapter, or of the full model."""
    base: list[str]
    """Those of the base model, if it is saved beside a PEFT adapter."""


def list_saved_parameters(policy: Policy) -> SavedParameters:
    head = [name for name, _ in policy.named_parameters() if name.startswith((f"{VALUE_HEAD}.", f"{EMBEDDER}."))]
    if custom := policy.save_info.custom_adapter:
        names = custom.tensor_names.union(policy.checkpoint_param_names())
        return SavedParameters(head, [name for name, _ in policy.lm.named_parameters("lm") if name in names], [])
    base = {
        name: tensor
        for name, tensor in policy.lm.named_parameters("lm")
        if _belongs_to_full_model(policy, name) and tensor.is_floating_point()  # quantized weights are bytes
    }
    if not policy.adapter:
        unused = get_untied_head_parameters(policy.lm) if policy.is_reward_model else set()
        return SavedParameters(head, [name for name, tensor in base.items() if tensor not in unused], [])
    adapter = [name for name in policy.checkpoint_param_names() if name not in head]
    return SavedParameters(head, adapter, list(base) if policy.save_info.needs_own_base else [])


def _belongs_to_full_model(policy: Policy, name: str) -> bool:
    """Where PEFT keeps a module and a trainable copy of it, only one of them is saved under the module's name."""
    return not ADAPTER_PARAMETER.search(name) if policy.adapter else ".original_module." not in name


def find_unsaved_parameters(policy: Policy) -> list[str]:
    """Returns the names of the parameters that train, but that `write_model` would leave out."""
    head, main, base = list_saved_parameters(policy)
    if is_peft_adapter(policy) and policy.adapter.active_peft_config.peft_type == "LORA":
        # PEFT chooses the tensors of an adapter by their names, so each one's index can take its place.
        indices = {name.replace(pissa.TRAINED, "weight"): torch.tensor([index]) for index, name in enumerate(main)}
        chosen = to_peft_state(policy, {name: index for name, index in indices.items() if name.startswith("lm.")})
        main = [main[int(index)] for index in chosen.values()]
    saved = {*head, *main, *base}
    return [name for name in policy.ever_trainable_names() if name not in saved]
