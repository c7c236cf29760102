"""Exporting a run's result as an adapter or as one full model."""

import functools
import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from harness.core.errors import UserError
from harness.engines.precision import PRECISIONS
from harness.export.model_card import make_model_card
from harness.inference.cpu_runner import make_cpu_runner
from harness.inference.trained_model import TrainedModel
from harness.models.adapters.quantization import dequantize
from harness.models.adapters.uniform_rank import make_rank_uniform
from harness.models.adapters.weight_deltas import merge_adapter
from harness.models.io.fp32_weights import get_fp32_parameters
from harness.models.io.results.history import strip_folders
from harness.models.io.results.probe import OutputProbe
from harness.models.io.writing.writer import make_manifest, write_model
from harness.models.policy import Policy
from harness.storage.atomic import TEMP_PREFIX, wrap_write_errors
from harness.storage.cache import get_cache_root
from harness.storage.mmap_offload import Offloader, to_mmap

MODEL_NAME_KEYS = ("_name_or_path", "name")


@dataclass(frozen=True)
class ExportResult:
    """What an export holds, and how closely it matches the model that was trained."""

    is_adapter: bool
    reload_error: float | None
    """The largest difference on the probe between the loaded model and the recorded outputs, if there are any."""
    gap: float | None
    """The largest change on the probe that merging and casting made to a full model."""


def export_model(
    trained: TrainedModel, destination: Path, *, merge: bool, dtype: torch.dtype | None, name: str | None = None
) -> ExportResult:
    """Writes the export, with its model card. Nothing appears in `destination` unless all of it was written.

    `name` is the one by which the card loads it, if that is not the folder's.
    """
    deltas = trained.source.deltas
    is_adapter = bool(deltas) and deltas[-1].is_adapter and not merge
    if dtype and is_adapter:
        raise UserError("--dtype is for a full model, and this is an adapter. Add --merge.")
    # An existing destination may be the working folder or a separate disk, so the temporary folder goes inside it.
    with (
        wrap_write_errors(destination),
        _temporary_folder_in(destination if destination.exists() else destination.parent) as scratch,
    ):
        tmp = scratch / "export"
        offload = functools.partial(to_mmap, cache=scratch)
        policy, loaded_probe = trained.load_checked(offload)
        base_fingerprint = trained.source.base.fingerprint(get_cache_root(None)) if is_adapter else ""
        if is_adapter:
            _write_adapter(policy, tmp, destination, base_fingerprint)
            probe = trained.probe or loaded_probe
            gap = None
        else:
            probe = _write_full_model(policy, loaded_probe, tmp, dtype, offload)
            gap = probe.max_difference(loaded_probe)
        for config in tmp.rglob("config.json"):
            _remove_local_folders(config)
        precision = trained.precision if dtype in (None, torch.float32) else None
        make_manifest(policy, trained.history, probe, base_fingerprint, precision).write(tmp)
        result = ExportResult(is_adapter, trained.probe.max_difference(loaded_probe) if trained.probe else None, gap)
        card = make_model_card(trained, tmp, name or destination.name, gap)
        (tmp / "README.md").write_text(card, encoding="utf-8")
        if scratch.parent == destination:
            for entry in tmp.iterdir():
                entry.rename(destination / entry.name)
        else:
            tmp.rename(destination)
    return result


@contextmanager
def _temporary_folder_in(folder: Path) -> Iterator[Path]:
    """Yields a folder to which merged layers are offloaded, so that the model need not fit in memory."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=folder) as scratch:
        yield Path(scratch)


def _remove_local_folders(config_file: Path) -> None:
    """Removes the paths that the config of a composite model records for each of its components."""

    def cleaned(values: dict[str, object]) -> dict[str, object]:
        return {
            key: strip_folders(value) if key in MODEL_NAME_KEYS and isinstance(value, str) else value
            for key, value in values.items()
        }

    content = config_file.read_bytes()
    if (config := json.loads(content, object_hook=cleaned)) != json.loads(content):
        config_file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _write_adapter(policy: Policy, folder: Path, destination: Path, base_fingerprint: str) -> None:
    policy.save_info.needs_own_base |= policy.source.has_bundled_base
    if not policy.save_info.custom_adapter:
        make_rank_uniform(policy)

    def gather(names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        return ((name, policy.get_parameter(name).detach().clone()) for name in names)

    write_model(policy, gather, folder, destination, base_fingerprint)


def _write_full_model(
    policy: Policy, loaded_probe: OutputProbe, folder: Path, chosen: torch.dtype | None, offload: Offloader
) -> OutputProbe:
    """Writes the policy as one merged model, and returns that model's probe."""
    dequantize(policy, offload)
    if policy.save_info.custom_adapter:
        merge_adapter(policy, offload)
    elif policy.adapter:
        # Casting each layer as it is merged saves disk space, but would also round those that stay in fp32.
        merged_dtype = None if chosen and get_fp32_parameters(policy.lm, chosen) else chosen
        merge_adapter(policy, lambda tensor: offload(tensor.to(merged_dtype)))
    policy.requires_grad_(False)
    always_fp32 = set(get_fp32_parameters(policy.lm, torch.bfloat16).values())
    present = {tensor.dtype for tensor in policy.parameters() if tensor.ndim > 1 and tensor not in always_fp32}
    dtype = chosen or functools.reduce(torch.promote_types, present)
    precision = replace(PRECISIONS["fp32"], compute=dtype)
    dtypes = {
        tensor: precision.get_parameter_dtype(policy.lm, name, tensor) for name, tensor in policy.named_parameters()
    }

    def gather(names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            parameter = policy.get_parameter(name)
            yield name, parameter.detach().to(dtypes[parameter], copy=True)

    probe = OutputProbe.take(policy, make_cpu_runner(policy, dtypes), loaded_probe.rows)
    if not math.isfinite(probe.max_difference(loaded_probe)):
        raise UserError(f"In {dtype}, this model's outputs are not finite. Choose another --dtype.")
    write_model(policy, gather, folder, folder)
    return probe
