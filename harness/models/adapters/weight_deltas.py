"""Applying adapters and checkpoints to a loaded model, and merging adapters into it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from harness.core.errors import UserError, first_line
from harness.models.adapters import pissa
from harness.models.adapters.constants import CLASSIFIER_HEADS, PeftConfigDict
from harness.models.adapters.custom_adapter import (
    assign_custom_tensors,
    attach_custom_adapter,
    build_saved_method,
    check_merge,
    compute_sample_outputs,
    describe_base,
    get_custom_buffers,
    get_peft_buffers,
)
from harness.models.adapters.published_names import get_published_renaming
from harness.models.adapters.renaming import PEFT_PREFIX, ModuleRenaming
from harness.models.heads.value_head import ADAPTER_SCORE_WEIGHT
from harness.models.introspection import get_running_statistics, get_vocabulary_module_names, is_tied
from harness.models.io.expansion import ensure_vocab_size, expand_layers
from harness.models.io.sources import ADAPTER_WEIGHTS, WeightDelta
from harness.models.moe.experts import use_grouped_matmuls
from harness.models.policy import Policy
from harness.models.vlm.assemble import assemble_vlm
from harness.storage.checkpoint import Checkpoint, DamagedCheckpointError
from harness.storage.mmap_offload import Offloader


def attach_adapter(policy: Policy, config: PeftConfig) -> None:
    """Adds PEFT's layers to the model in place. PEFT's wrapper is kept only to save and merge the adapter."""
    policy.adapter = get_peft_model(policy.lm, config)
    if getattr(config, "target_parameters", None):
        use_grouped_matmuls(policy.lm)


def make_peft_config(policy: Policy, saved: PeftConfigDict) -> PeftConfig:
    """Returns the PEFT config that attaches a saved adapter. A reward model's head is loaded separately."""
    saved = _get_inverse_renaming(policy).config(saved)
    if saved["peft_type"] not in PEFT_TYPE_TO_CONFIG_MAPPING:
        raise ValueError(f"the installed PEFT has no adapter type {saved['peft_type']}")
    whole = [name for name in saved.get("modules_to_save") or () if name not in CLASSIFIER_HEADS]
    changes: PeftConfigDict = {"inference_mode": False, "task_type": policy.peft_task}
    if "modules_to_save" in saved:
        changes["modules_to_save"] = whole or None
    return PeftConfig.from_peft_type(**{**saved, **changes})


def read_adapter_weights(policy: Policy, delta: WeightDelta) -> dict[str, torch.Tensor]:
    """Returns a LoRA adapter's tensors under PEFT's names, from its own file or from a checkpoint."""
    if not delta.origin:
        return _get_inverse_renaming(policy).tensors(_read_adapter_file(delta))
    tensors = _read_checkpoint_tensors(delta, ("lm.",))
    return {name.replace("lm.", PEFT_PREFIX, 1).replace(".default", ""): tensor for name, tensor in tensors.items()}


def _read_adapter_file(delta: WeightDelta) -> dict[str, torch.Tensor]:
    """Returns the stored tensors, apart from a reward model's head."""
    stored = load_file(delta.repository.folder / ADAPTER_WEIGHTS)
    stored.pop(ADAPTER_SCORE_WEIGHT, None)
    return stored


def _get_inverse_renaming(policy: Policy) -> ModuleRenaming:
    return get_published_renaming(policy).inverse()


def attach_saved_adapter(policy: Policy, config: PeftConfigDict) -> None:
    """Attaches an adapter of the saved shape, without its weights."""
    attach_adapter(policy, make_peft_config(policy, config))
    for _, parameter in policy.trainable_parameters():
        parameter.data = parameter.data.float()


def prepare_for_delta(policy: Policy, delta: WeightDelta, offload: Offloader) -> None:
    """Adds the layers, the vision encoders and the vocabulary that the model had when the delta was trained."""
    expand_layers(policy.lm, delta.expansion.layers, offload)
    assemble_vlm(policy, delta.expansion.vlm)
    if not policy.source.embedding:
        ensure_vocab_size(policy.lm, _read_vocab_size(policy, delta) or 0)


def _read_vocab_size(policy: Policy, delta: WeightDelta) -> int | None:
    """A LoRA adapter does not record the size, but holds the embedding if that was enlarged."""
    if delta.origin:
        return delta.origin["vocabulary"]
    if delta.custom_config:
        return delta.custom_config["vocab_size"]
    own = get_vocabulary_module_names(policy.lm)
    modules = [*own, *map(get_published_renaming(policy).name, own)]
    names = [f"{PEFT_PREFIX}{name}{part}.weight" for name in modules for part in ("", ".base_layer")]
    try:
        with safe_open(delta.repository.folder / ADAPTER_WEIGHTS, framework="pt") as file:
            return max((file.get_slice(name).get_shape()[0] for name in set(names) & set(file.keys())), default=None)
    except SafetensorError:
        return None  # loading the adapter reports the error


def load_delta(policy: Policy, delta: WeightDelta) -> None:
    """Attaches the delta's adapter, if it has one, and loads its weights."""
    with wrap_shape_errors(delta, policy):
        if delta.custom_config:
            _load_custom_adapter(policy, delta)
            return
        if delta.adapter_config:
            attach_saved_adapter(policy, delta.adapter_config)
        if delta.origin:
            _assign_tensors(policy, _read_trained_tensors(policy, delta))
        else:
            load_adapter_weights(policy, read_adapter_weights(policy, delta))


def _load_custom_adapter(policy: Policy, delta: WeightDelta) -> None:
    assert delta.custom_config
    method = build_saved_method(delta, policy.source)
    adapter = describe_base(policy, method)
    if lora_config := delta.custom_config["lora"]:
        attach_saved_adapter(policy, lora_config)
    with torch.random.fork_rng([]):  # whatever `adapt` draws is about to be replaced
        attach_custom_adapter(policy, adapter)
    if delta.origin:
        values = _read_trained_tensors(policy, delta)
    else:
        loaded = method.load(policy, _read_adapter_file(delta), delta.repository.folder)
        values = {f"lm.{name}": tensor for name, tensor in loaded.items()}
    assign_custom_tensors(policy, values)


def _read_trained_tensors(policy: Policy, checkpoint: WeightDelta) -> dict[str, torch.Tensor]:
    # An embedding model's pooling and dense modules come from the last delta only.
    prefixes = ("lm.", "embedder.") if checkpoint is policy.source.deltas[-1] else ("lm.",)
    return _read_checkpoint_tensors(checkpoint, prefixes)


@contextmanager
def wrap_shape_errors(delta: WeightDelta, policy: Policy) -> Iterator[None]:
    """Turns an error from reading or applying the delta into a `UserError` that names it."""
    try:
        yield
    except (DamagedCheckpointError, SafetensorError) as error:
        raise UserError(f"{policy.source.key}: cannot read {delta.repository.name}: {error}. Name another.") from None
    except (ValueError, RuntimeError, AttributeError) as error:
        raise UserError(
            f"{policy.source.key}: {delta.repository.name} does not fit {policy.source.base.name} "
            f"({first_line(error)[:200]}). Name the model that it was made on."
        ) from None


def load_adapter_weights(policy: Policy, weights: dict[str, torch.Tensor], adapter: str = "default") -> None:
    """Loads the weights strictly. PEFT alone would accept both missing and unexpected layers."""
    result = set_peft_model_state_dict(policy.adapter, weights, adapter)
    # A tensor that several layers share is stored under one name, and PEFT computes some frozen ones itself.
    tensors = policy.adapter.state_dict(keep_vars=True)
    loaded = {tensors[name] for name in tensors.keys() - set(result.missing_keys)}
    missing = (
        name
        for name in result.missing_keys
        if adapter in name.split(".") and tensors[name] not in loaded and ".modules_to_save." not in name
        if ".lora_" in name or tensors[name].requires_grad
    )
    if unmatched := [*result.unexpected_keys, *missing]:
        raise ValueError(f"no match for {unmatched[0]}")


def _assign_tensors(policy: Policy, tensors: Mapping[str, torch.Tensor]) -> None:
    """Assigns the tensors without copying them, so that they stay mapped from the checkpoint's files."""
    buffers = get_running_statistics(policy) | get_peft_buffers(policy)
    for name, value in tensors.items():
        tensor = buffers[name] if name in buffers else policy.get_parameter(name)
        tensor.data = value.view(tensor.shape)


def _read_checkpoint_tensors(checkpoint: WeightDelta, parts: tuple[str, ...]) -> dict[str, torch.Tensor]:
    state = Checkpoint.open(checkpoint.repository.folder).parts["weights"]
    return {name: value for name, value in pissa.join_halves(state) if name.startswith(parts)}


def has_adapter(policy: Policy) -> bool:
    """Returns whether a PEFT adapter or a custom one is attached."""
    return bool(policy.adapter or policy.save_info.custom_adapter)


def merge_adapter(policy: Policy, offload: Offloader) -> None:
    """Folds the attached adapter into the base weights in fp32, since half precision would round most of it away."""
    if policy.save_info.custom_adapter:
        _merge_custom_adapter(policy, offload)
        return
    try:
        _merge_peft_adapter(policy, offload)
    except (NotImplementedError, ValueError) as error:
        raise UserError(
            f"{policy.source.key}: this needs the adapter to be merged, which PEFT cannot do: {first_line(error)}"
        ) from None


@torch.no_grad()
def _merge_custom_adapter(policy: Policy, offload: Offloader) -> None:
    adapter = policy.save_info.custom_adapter
    assert adapter
    if not adapter.method.can_merge:
        raise UserError(
            f"{policy.source.key}: this needs the adapter of method={adapter.method.settings.name} to be merged, and "
            "that method has no `merge` hook. Add one to the plug-in."
        )
    for tensor in chain(policy.lm.parameters(), get_custom_buffers(policy).values()):
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            tensor.data = offload(tensor.data.float())
    outputs_before = compute_sample_outputs(policy)
    adapter.method.merge(policy)
    policy.save_info.custom_adapter = None
    if policy.adapter:
        _merge_peft_adapter(policy, offload)
    check_merge(policy, adapter, outputs_before)


def _merge_peft_adapter(policy: Policy, offload: Offloader) -> None:
    head = policy.lm.get_output_embeddings()
    adapted = [module for module in (head, policy.lm.get_input_embeddings()) if hasattr(module, "base_layer")]
    if adapted and is_tied(policy.lm):  # untie them, or what is merged into one would change both
        adapted[0].base_layer.weight = torch.nn.Parameter(head.weight.detach().clone())
    for layer in policy.lm.modules():
        if isinstance(layer, BaseTunerLayer):
            base = layer.get_base_layer().float()
            layer.merge()
            for parameter in base.parameters():
                parameter.data = offload(parameter.data)
    policy.adapter.merge_and_unload()
    policy.adapter = None
