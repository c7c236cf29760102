"""Writing `model/` when a run ends, with a manifest that records what the live model computed."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from harness.data.chat.renderer import get_completion_ending
from harness.engines.base import Engine
from harness.models.adapters.weight_deltas import has_adapter
from harness.models.io.fp32_weights import stays_in_fp32
from harness.models.io.results.history import with_stage
from harness.models.io.results.probe import OutputProbe, ProbeRunner
from harness.models.io.writing.parameters import list_saved_parameters
from harness.models.io.writing.writer import make_manifest, write_model
from harness.models.policy import Policy
from harness.storage.atomic import atomic_write
from harness.storage.run_folder import JsonObject, RunFolder
from harness.training.saving.earlier_results import restore_configs


def write_final_model(engine: Engine, folder: RunFolder, config: JsonObject, cache: Path) -> None:
    """Writes the run's `model/`. All ranks must call it. `config` is the run's, with the precision resolved."""
    policy = engine.policy
    probe = OutputProbe.take(policy, make_probe_runner(engine))
    if engine.ranks.is_main:
        _write_on_main(engine, folder, config, cache, probe)
    else:
        for names in list_saved_parameters(policy):
            deque(engine.gather_weights(names), maxlen=0)  # take part in the gathering
    engine.ranks.barrier()


def make_probe_runner(engine: Engine) -> ProbeRunner:
    """Returns a runner that probes the policy through its engine."""
    return ProbeRunner(engine.forward, engine.ranks.device, engine.precision.compute)


def set_stop_tokens(policy: Policy) -> None:
    """Adds the token that ends a turn in the chat template to those at which the model's generation stops."""
    generation = getattr(policy.lm, "generation_config", None)
    if generation and not policy.source.embedding:
        generation.eos_token_id = get_completion_ending(policy.tokenizer, generation.eos_token_id).tokens or None


def _write_on_main(engine: Engine, folder: RunFolder, config: JsonObject, cache: Path, probe: OutputProbe) -> None:
    policy = engine.policy
    dtype = None if has_adapter(policy) else engine.precision.get_save_dtype(bool(policy.inactive_params))

    def gather(names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in engine.gather_weights(names):
            is_cast = dtype and not stays_in_fp32(policy.lm, name, dtype)
            yield name, tensor.to(dtype) if is_cast else tensor

    set_stop_tokens(policy)
    record = folder.read_record()
    history = with_stage(record["history"], config, record)
    base_fingerprint = record["model"]["base_fingerprint"]
    with atomic_write(folder.model) as tmp:
        write_model(policy, gather, tmp, folder.model, base_fingerprint)
        restore_configs(folder, tmp, cache)
        make_manifest(policy, history, probe, base_fingerprint, config["train"]["precision"]).write(tmp)
