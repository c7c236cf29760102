"""Writes an adapter's weights and config, in the format of PEFT or through the method's own hooks."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

from peft import get_peft_model_state_dict
from torch import Tensor

from harness.models.adapters import pissa
from harness.models.adapters.constants import PeftConfigDict
from harness.models.adapters.custom_adapter import get_peft_buffers, get_stored_buffers
from harness.models.adapters.published_names import get_published_renaming
from harness.models.adapters.renaming import PEFT_PREFIX, ModuleRenaming
from harness.models.heads.value_head import (
    ADAPTER_SCORE_WEIGHT,
)
from harness.models.introspection import (
    get_running_statistics,
    get_vocabulary_module_names,
)
from harness.models.io.records import CustomAdapterConfig
from harness.models.io.sources import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CUSTOM_ADAPTER_CONFIG,
    ModelRepo,
)
from harness.models.policy import Policy
from harness.storage.tensors import save_tensors


def is_peft_adapter(policy: Policy) -> bool:
    return bool(policy.adapter) and not policy.save_info.custom_adapter


def describe_custom_adapter(policy: Policy, base: ModelRepo) -> CustomAdapterConfig:
    assert policy.save_info.custom_adapter
    return {
        "method": policy.save_info.custom_adapter.method.settings.model_dump(mode="json"),
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "vocab_size": getattr(policy.config, "vocab_size", None),
        "lora": describe_peft_adapter(policy, base) if policy.adapter else None,
    }


def describe_peft_adapter(policy: Policy, base: ModelRepo) -> PeftConfigDict:
    values = policy.adapter.active_peft_config.to_dict()
    if values.get("ensure_weight_tying") and values["modules_to_save"]:  # PEFT drops the head, but needs it to load
        values["modules_to_save"] = list(
            dict.fromkeys([*values["modules_to_save"], *get_vocabulary_module_names(policy.lm)])
        )
    values |= {"base_model_name_or_path": base.name, "revision": base.revision, "inference_mode": True}
    return {key: sorted(value) if isinstance(value, set) else value for key, value in values.items()}


def write_peft_adapter(
    policy: Policy, weights: Iterable[tuple[str, Tensor]], folder: Path, base: ModelRepo, score: Tensor | None
) -> None:
    statistics = [item for item in get_running_statistics(policy).items() if ".modules_to_save." in item[0]]
    buffers = (*pissa.get_fixed_halves(policy), *statistics, *get_peft_buffers(policy).items())
    tensors = {name: tensor.cpu() for name, tensor in (*weights, *buffers)}
    renaming = get_adapter_renaming(policy)
    state = renaming.tensors(to_peft_state(policy, tensors))
    if policy.source.embedding:  # sentence-transformers drops DoRA's magnitudes without this suffix. PEFT takes both
        state = {re.sub(r"(?<=lora_magnitude_vector)$", ".weight", name): tensor for name, tensor in state.items()}
    _write_adapter_file(state, score, folder)
    config = renaming.config(describe_peft_adapter(policy, base))
    if score is not None:
        config |= {"task_type": "SEQ_CLS", "modules_to_save": [*(config.get("modules_to_save") or ()), "score"]}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def write_custom_adapter(
    policy: Policy, weights: Iterable[tuple[str, Tensor]], folder: Path, base: ModelRepo, score: Tensor | None
) -> None:
    assert policy.save_info.custom_adapter
    tensors = {name: tensor.cpu() for name, tensor in (*weights, *get_stored_buffers(policy).items())}
    tensors = {name.removeprefix("lm."): tensor for name, tensor in pissa.join_halves(tensors)}
    (folder / CUSTOM_ADAPTER_CONFIG).write_text(json.dumps(describe_custom_adapter(policy, base), indent=2))
    state = policy.save_info.custom_adapter.method.save(policy, tensors, folder)
    _write_adapter_file(state, score, folder)


def _write_adapter_file(state: Mapping[str, Tensor], score: Tensor | None, folder: Path) -> None:
    # One tensor may be there under several names, and safetensors rejects tensors that share memory.
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in state.items()}
    if score is not None:
        tensors[ADAPTER_SCORE_WEIGHT] = score
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)


def get_adapter_renaming(policy: Policy) -> ModuleRenaming:
    """Returns the renaming to the base's names. A bundled base is the language model alone, and needs none."""
    if is_peft_adapter(policy) and not policy.save_info.needs_own_base:
        return get_published_renaming(policy)
    return ModuleRenaming({})


def to_peft_state(policy: Policy, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns those of the tensors that belong in an adapter's file, under the names that they have there."""
    own_names = {
        tensor: f"{PEFT_PREFIX}{name.removeprefix('lm.')}"
        for name, tensor in chain(policy.named_parameters(), policy.named_buffers())
    }
    state = {f"{PEFT_PREFIX}{name.removeprefix('lm.')}": tensor for name, tensor in pissa.join_halves(tensors)}
    # PEFT wants a tied weight under both names, and a tensor that layers share under the name in its own wrapper.
    every_name = chain(
        policy.adapter.named_parameters(remove_duplicate=False), policy.adapter.named_buffers(remove_duplicate=False)
    )
    for name, tensor in every_name:
        if name not in state and own_names.get(tensor) in state:
            state[name] = state[own_names[tensor]]
    # FRoD keeps its fixed projections in the wrapper alone.
    state |= {name: buffer for name, buffer in policy.adapter.named_buffers() if buffer not in own_names}
    return dict(get_peft_model_state_dict(policy.adapter, state, save_embedding_layers=False))
