"""Writes a policy's folder: its adapter or its full model, its heads, and any base that must be saved with it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from harness.models.adapters.weight_deltas import has_adapter
from harness.models.embedding.policy import EmbeddingPolicy, EncoderDict
from harness.models.heads.value_head import (
    TRL_HEAD_PREFIX,
    VALUE_HEAD_FILE,
)
from harness.models.io.results.history import TrainingHistory
from harness.models.io.results.probe import OutputProbe
from harness.models.io.sources import (
    BUNDLED_BASE,
    QUANTIZATION_FILE,
    ModelRepo,
)
from harness.models.io.writing.adapters import (
    get_adapter_renaming,
    is_peft_adapter,
    write_custom_adapter,
    write_peft_adapter,
)
from harness.models.io.writing.full_model import write_full_model, write_tokenizer_files
from harness.models.io.writing.parameters import GatherWeights, list_saved_parameters
from harness.models.policy import Policy
from harness.storage.result_manifest import ResultManifest
from harness.storage.stable_links import make_stable_link
from harness.storage.tensors import save_tensors


def make_manifest(
    policy: Policy, history: TrainingHistory, probe: OutputProbe, base_fingerprint: str, precision: str | None
) -> ResultManifest:
    """Returns the manifest for what `write_model` writes."""
    has_local_base = has_adapter(policy) and not policy.save_info.needs_own_base and not policy.source.base.revision
    fingerprint = base_fingerprint if has_local_base else None
    renamed = dict(get_adapter_renaming(policy).prefixes)
    return ResultManifest(
        dict(history), probe.describe(), fingerprint, renamed, policy.save_info.plugin_tensors, precision
    )


def write_model(
    policy: Policy, gather: GatherWeights, folder: Path, final_folder: Path, base_fingerprint: str = ""
) -> None:
    """Writes the policy's adapter, or else its full model, into a new folder that will be renamed to `final_folder`.

    Given the fingerprint of its base, an adapter refers to that base by a link that outlives changes to the base's run.
    """
    folder.mkdir()
    names = list_saved_parameters(policy)
    head = {name.partition(".")[2]: tensor.cpu() for name, tensor in gather(names.head)}
    score = head["weight"] if policy.is_reward_model else None
    if isinstance(policy, EmbeddingPolicy):
        folders = policy.save_modules(head, folder)
        if isinstance(policy.lm, EncoderDict):
            _write_each_transformer(policy, gather, names.main, folders)
            return
    elif head and score is None:
        save_tensors({f"{TRL_HEAD_PREFIX}.{name}": tensor for name, tensor in head.items()}, folder / VALUE_HEAD_FILE)
    if not has_adapter(policy):
        write_full_model(policy, gather(names.main), folder, score)
        return
    write_adapter = write_peft_adapter if is_peft_adapter(policy) else write_custom_adapter
    write_adapter(
        policy, gather(names.main), folder, _get_base_reference(policy, final_folder, base_fingerprint), score
    )
    if policy.save_info.quantized_as:
        (folder / QUANTIZATION_FILE).write_text(json.dumps(policy.save_info.quantized_as, indent=2))
    write_tokenizer_files(policy, folder, is_classifier=score is not None)
    if policy.save_info.needs_own_base:
        _write_bundled_base(policy, gather, names.base, folder / BUNDLED_BASE)


def _write_bundled_base(policy: Policy, gather: GatherWeights, names: list[str], folder: Path) -> None:
    folder.mkdir()
    if custom := policy.save_info.custom_adapter:
        assert custom.base
        # Merged layers are in fp32, and a model is loaded in one dtype.
        dtype = reduce(torch.promote_types, {tensor.dtype for tensor in custom.base.parameters() if tensor.ndim > 1})
        weights = (
            (name, tensor.to(torch.promote_types(tensor.dtype, dtype)))
            for name, tensor in custom.base.named_parameters("lm")
        )
        write_full_model(policy.with_lm(custom.base), weights, folder)
    else:
        write_full_model(policy, chain(policy.save_info.unquantized.items(), gather(names)), folder)


def _write_each_transformer(
    policy: Policy, gather: GatherWeights, names: list[str], folders: Mapping[nn.Module, Path]
) -> None:
    for subfolder, model in policy.lm.items():
        prefix = f"lm.{subfolder}."
        own = gather(name for name in names if name.startswith(prefix))
        weights = ((name.removeprefix(prefix), tensor) for name, tensor in own)
        write_full_model(Policy(model, None, policy.source), weights, folders[model])


def _get_base_reference(policy: Policy, final_folder: Path, fingerprint: str) -> ModelRepo:
    """Returns the base model under the name by which the saved adapter refers to it."""
    if policy.save_info.needs_own_base:
        return ModelRepo(str(final_folder / BUNDLED_BASE), final_folder / BUNDLED_BASE)
    base = policy.source.base
    return replace(base, name=make_stable_link(base.name, fingerprint)) if fingerprint else base
