"""Attaching, loading and merging an adapter through the `save`, `load` and `merge` hooks of its method."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import torch
from peft import PeftModel
from pydantic import ValidationError
from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.core.errors import UserError
from harness.core.method import Method
from harness.core.settings.registry import get_choices
from harness.models.adapters import pissa
from harness.models.introspection import get_running_statistics, get_transformers
from harness.models.io.save_info import CustomAdapter
from harness.models.io.sources import ModelSource, WeightDelta
from harness.models.policy import Policy

MERGE_TOLERANCE = 1e-3
"""The largest mean change in the outputs, relative to their mean size, that is put down to rounding in a merge."""


def build_saved_method(delta: WeightDelta, source: ModelSource) -> Method:
    """Returns the method that saved a custom adapter.

    The adapter's files only name the method. Its code must already be registered, by a plug-in that the user has
    loaded, so that a downloaded adapter cannot run code of its own choice.
    """
    assert delta.custom_config
    values = delta.custom_config["method"]
    name = str(values.get("name"))
    problem = f"{source.key}: {delta.repository.name} was saved by method={name}"
    settings_class = get_choices("method").get(name)
    if settings_class is None:
        raise UserError(
            f"{problem}, a plug-in that is not loaded. Give its folder with --config-dir (`config_dirs` in Python), "
            "or install its package."
        )
    try:
        settings = settings_class(**values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(["method", *map(str, first["loc"])])
        raise UserError(f"{problem}, whose code now rejects {key} ({first['msg']}). Use the earlier version.") from None
    if (settings.named_code() or settings.code_files()) and not source.trust_remote_code:
        raise UserError(
            f"{problem}, with settings that name other code to run. If you have read and trust that code, add "
            "--trust-remote-code, or set model.trust_remote_code=true for training."
        )
    method: Method = settings.build()
    if not method.has_custom_adapter:
        raise UserError(f"{problem}, whose code has no `save`, `load` or `merge` now. Use the earlier version.")
    return method


def describe_base(policy: Policy, method: Method) -> CustomAdapter:
    """Returns the record of an adapter that is about to be attached. It has no tensors yet."""
    if get_transformers(policy.lm) != [policy.lm]:
        raise UserError(
            f"method={method.settings.name} saves an adapter, which needs a model with one transformer at the top of "
            "its folder. Use method=full or method=freeze."
        )
    source = policy.source
    is_base_saved = bool(policy.save_info.merged) or source.is_expanded or source.has_bundled_base
    base = _copy_modules(policy.lm) if is_base_saved else None
    return CustomAdapter(method, frozenset(), _get_shapes(policy.lm), base)


def attach_custom_adapter(policy: Policy, adapter: CustomAdapter) -> None:
    """Calls the method's `adapt`, and records the tensors that it adds."""
    tensors_before = set(_get_tensors(policy).values())
    adapter.method.adapt(policy)
    if isinstance(policy.lm, PeftModel):
        policy.lm = policy.lm.get_base_model()
    added = {name for name, tensor in _get_tensors(policy).items() if tensor not in tensors_before}
    added -= pissa.get_byte_buffer_names(policy)  # these are saved as part of A and B
    policy.save_info.custom_adapter = replace(adapter, tensor_names=frozenset(added))


def assign_custom_tensors(policy: Policy, values: Mapping[str, Tensor]) -> None:
    """Gives the attached adapter its saved values. Raises `ValueError` if one is missing or does not fit."""
    adapter = policy.save_info.custom_adapter
    assert adapter
    tensors = _get_tensors(policy)
    unmatched = [*sorted(values.keys() - tensors.keys()), *sorted(adapter.tensor_names - values.keys())]
    if unmatched:
        raise ValueError(f"no match for {unmatched[0].removeprefix('lm.')}")
    for name, value in values.items():
        if value.shape != tensors[name].shape:
            raise ValueError(f"{name.removeprefix('lm.')} has another shape")
        tensors[name].data = value
    own_names = frozenset(name for name in values if name.startswith("lm."))
    policy.save_info.custom_adapter = replace(adapter, tensor_names=own_names)


def get_custom_buffers(policy: Policy) -> dict[str, Tensor]:
    """Returns the buffers that belong to a custom adapter, by their names in the policy."""
    adapter = policy.save_info.custom_adapter
    names = adapter.tensor_names if adapter else frozenset()
    return {name: buffer for name, buffer in policy.named_buffers() if name in names}


def get_peft_buffers(policy: Policy) -> dict[str, Tensor]:
    """Returns the buffers that a PEFT adapter saves, such as VeRA's random projections."""
    if not policy.adapter:
        return {}
    buffers = {}
    for name, buffer in policy.lm.named_buffers("lm"):
        owner, _, attribute = name.rpartition(".")
        if attribute == "default" and attribute not in policy.get_submodule(owner)._non_persistent_buffers_set:
            buffers[name] = buffer
    return {name: buffer for name, buffer in buffers.items() if ".trainable_tokens_" not in name}


def get_stored_buffers(policy: Policy) -> dict[str, Tensor]:
    """Returns the tensors other than parameters that a checkpoint holds.

    PiSSA's fixed halves are among them because an SVD need not give the same result on another machine.
    """
    adapter_buffers = get_custom_buffers(policy) | get_peft_buffers(policy)
    return dict(pissa.get_fixed_halves(policy)) | get_running_statistics(policy) | adapter_buffers


@torch.no_grad()
def compute_sample_outputs(policy: Policy) -> Tensor:
    """Returns the logits or hidden states for a few tokens, to compare the model before and after a merge."""
    lm = policy.unpacked_lm().eval()
    return lm(input_ids=torch.arange(8)[None] % len(policy.tokenizer), use_cache=False)[0]


def check_merge(policy: Policy, adapter: CustomAdapter, outputs_before: Tensor) -> None:
    """Raises `UserError` unless the merged model has the base's structure and the adapted model's outputs."""
    problem = f"The `merge` of method={adapter.method.settings.name}"
    different = _get_shapes(policy.lm).items() ^ adapter.base_shapes.items()
    if different:
        name, _ = min(different)
        raise UserError(f"{problem} does not restore the base model's modules: {name} differs. Fix the plug-in.")
    change = float((compute_sample_outputs(policy) - outputs_before).abs().mean() / outputs_before.abs().mean())
    if not change <= MERGE_TOLERANCE:
        raise UserError(f"{problem} changes the model's outputs by {change:.1%} on average. Fix the plug-in.")


def _get_tensors(policy: Policy) -> dict[str, Tensor]:
    """Returns the parameters and the persistent buffers. A tied weight appears under its first name only."""
    persistent = policy.state_dict().keys()
    return {
        name: tensor for name, tensor in chain(policy.named_parameters(), policy.named_buffers()) if name in persistent
    }


def _get_shapes(lm: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in lm.state_dict().items()}


def _copy_modules(lm: PreTrainedModel) -> PreTrainedModel:
    """Returns a copy of the model whose parameters share the memory of the original's."""
    shared = {id(parameter): nn.Parameter(parameter.data, requires_grad=False) for parameter in lm.parameters()}
    return copy.deepcopy(lm, shared)
