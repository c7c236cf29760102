"""A run's result as a folder to hand on: the adapter, or one whole model."""

import functools
import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from harness.contracts import Wants
from harness.engines.precision import PRECISIONS
from harness.engines.ranks import claim_device
from harness.errors import UserError
from harness.models.patches import merge_adapter
from harness.models.policy import Policy
from harness.models.quantizing import dequantize
from harness.models.saving import write_model
from harness.models.sources import OWN_BASE
from harness.models.vision.families import JOINED
from harness.results.card import model_card
from harness.results.trained import Trained
from harness.storage.files import UNFINISHED, reporting_write_errors
from harness.storage.spilling import spilled

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Exported:
    is_adapter: bool
    has_class: bool
    """Plain transformers can load it."""
    gap: float | None = None
    """The largest change in a log-probability of a probe sentence, where weights were merged or cast."""


def export(trained: Trained, destination: Path, *, merge: bool, dtype: torch.dtype | None) -> Exported:
    has_adapter = trained.source.last_adapter_config is not None
    if dtype and has_adapter and not merge:
        raise UserError("--dtype is for a whole model, and this is an adapter. Add --merge.")
    # In the destination if it exists, since that may be the working folder, or a disk of its own.
    with (
        reporting_write_errors(destination),
        _scratch_in(destination if destination.exists() else destination.parent) as scratch,
    ):
        draft = scratch / "export"
        if has_adapter and not merge:
            result = _write_adapter(trained, draft, destination, scratch)
        else:
            result = _write_whole(trained, draft, dtype, scratch)
        card = model_card(trained, destination.name, result.is_adapter, result.gap, result.has_class)
        (draft / "README.md").write_text(card, encoding="utf-8")
        if scratch.parent != destination:
            draft.rename(destination)
        for entry in draft.iterdir() if scratch.parent == destination else ():
            entry.rename(destination / entry.name)
    return result


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """Merged layers wait there, so that no model is too large for memory."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=folder) as scratch:
        yield Path(scratch)


def _write_adapter(trained: Trained, folder: Path, destination: Path, scratch: Path) -> Exported:
    policy = trained.on_host(lambda tensor: spilled(tensor, scratch))
    policy.needs_own_base |= trained.source.base.folder == trained.source.patches[-1].repository.folder / OWN_BASE

    def gather(names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        return ((name, policy.get_parameter(name).detach().clone()) for name in names)

    write_model(policy, gather, folder, destination)
    return Exported(is_adapter=True, has_class=policy.lm.config.model_type != JOINED)


def _write_whole(trained: Trained, folder: Path, chosen: torch.dtype | None, scratch: Path) -> Exported:
    def spill(tensor: Tensor) -> Tensor:
        return spilled(tensor, scratch)

    # On a GPU if there is one, as in training: the CPU's kernel may round a weight to another code.
    policy = trained.on_host(spill, quantizing_on=claim_device(None, 0))
    expected = _probe(policy)
    dequantize(policy, spill)
    if policy.adapter:
        merge_adapter(policy, lambda tensor: spill(tensor.to(chosen)))
    policy.requires_grad_(False)
    present = {tensor.dtype for tensor in policy.parameters() if tensor.ndim > 1}
    dtype = chosen or functools.reduce(torch.promote_types, present)
    precision = replace(PRECISIONS["fp32"], compute=dtype)
    dtypes = {tensor: precision.dtype_of(policy.lm, name, tensor) for name, tensor in policy.named_parameters()}

    def gather(names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            parameter = policy.get_parameter(name)
            yield name, parameter.detach().to(dtypes[parameter], copy=True)

    gap = float((_probe(policy, dtypes) - expected).abs().max())
    if not math.isfinite(gap):
        raise UserError(f"In {dtype}, this model's outputs are not finite. Choose another --dtype.")
    write_model(policy, gather, folder, folder)
    return Exported(is_adapter=False, has_class=policy.lm.config.model_type != JOINED, gap=gap)


@torch.no_grad()
def _probe(policy: Policy, stored_as: dict[nn.Parameter, torch.dtype] | None = None) -> Tensor:
    """In fp32, with only one layer's weights widened at a time."""
    rounding, blocks = stored_as or {}, policy.blocks()
    inside = {parameter for block in blocks for parameter in block.parameters()}
    with ExitStack() as whole_pass, ExitStack() as one_block:
        whole_pass.enter_context(_widened([p for p in policy.parameters() if p not in inside], rounding))

        def on_entry(block: nn.Module, arguments: object) -> None:
            one_block.close()
            one_block.enter_context(_widened(list(block.parameters()), rounding))

        for block in blocks:
            whole_pass.enter_context(block.register_forward_pre_hook(on_entry))
        wants = Wants(log_probs=not policy.only_scores, values=policy.only_scores)
        outputs: dict[str, Tensor] = policy(
            policy.layout(is_packed=False).collate(policy.probe_examples()[-1:], CPU), wants
        )
    return policy.probed(outputs)


@contextmanager
def _widened(parameters: list[nn.Parameter], rounding: dict[nn.Parameter, torch.dtype]) -> Iterator[None]:
    originals = {parameter: parameter.data for parameter in parameters if parameter.is_floating_point()}
    for parameter, data in originals.items():
        parameter.data = data.to(rounding.get(parameter, data.dtype)).float()
    yield
    for parameter, data in originals.items():
        parameter.data = data
