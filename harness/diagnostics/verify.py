"""`harness verify`: trains the user's config on a tiny model in several ways, and compares the results."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from harness.core.settings.capabilities import ONE_PROCESS
from harness.core.settings.sampler import LocalSamplerSettings
from harness.core.types import State
from harness.data.settings import HELD_OUT_LOCATION_KEYS, EvalSourceSettings
from harness.diagnostics.tiny_checkpoints import save_tiny_model
from harness.distributed.settings import LocalSettings
from harness.engines.settings import DdpSettings, EngineSettings, FsdpSettings
from harness.models.io.loader import load_tokenizer
from harness.models.settings import TransferSettings
from harness.models.vlm.resolve import VISION_ENCODER_KEYS
from harness.settings.aggregate import Settings
from harness.settings.evaluation import EvalSettings
from harness.settings.run import RunSettings
from harness.storage.checkpoint import Checkpoint
from harness.storage.run_folder import RunFolder
from harness.tracking.console import suppress_logs
from harness.tracking.settings import NoLoggerSettings
from harness.training.run import train
from harness.training.setup.run_spec import RunSpec, load_run_spec

log = logging.getLogger(__name__)

STEPS = 3
BATCH_SIZE = 5
"""It is odd, so that two ranks get different numbers of examples."""
ROUNDING_TOLERANCE = 1e-4
"""The relative difference that rounding may cause over several steps."""
ZERO = 1e-12
"""A smaller value is zero up to rounding, as GRPO's loss is when all completions have the same length."""


@dataclass(frozen=True)
class Check:
    """One comparison between two ways of running the same config."""

    name: str
    difference: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance


class Verification:
    """Checks that micro-batching, the forward path, the ranks, saving and resuming do not change a result."""

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        train_in_subprocesses: Callable[[Settings], None],
        measure_reload_error: Callable[[RunFolder], float | None],
    ) -> None:
        """`folder` takes the tiny models and the runs.

        `measure_reload_error` loads a run's `model/`, and returns how far it is from the model that trained. It returns
        None for a model that cannot be loaded.
        """
        self._engine = settings.engine
        self._folder = folder
        self._train_in_subprocesses = train_in_subprocesses
        self._measure_reload_error = measure_reload_error
        short = _shorten(settings)
        spec = load_run_spec(short)
        # Other micro-batches draw other dropout masks, so only the resume is checked with dropout.
        self._with_dropout = self._use_tiny_models(short, spec, dropout=True)
        self._without_dropout = self._use_tiny_models(short, spec, dropout=False)

    def checks(self) -> Iterator[Check]:
        log.info("Training %d steps in fp32 on the %s, several ways, with random weights.", STEPS, self._engine.device)
        settings = self._without_dropout
        baseline = self._train("baseline", settings)
        if settings.method.amplifies_rounding or settings.optimizer.amplifies_rounding:
            settings = settings.changed("run", resume=str(baseline.checkpoint(1)))
        variants = [
            ("one example in each micro-batch", settings.changed("train", micro_batch_tokens=1)),
            ("on the padded path", settings.changed("model", fast_path=False)),
        ]
        for number, (name, variant) in enumerate(variants):
            run = self._train(f"variant-{number}", variant)
            yield Check(name, _compare_runs(run, baseline), ROUNDING_TOLERANCE)
        engines = self._engines()
        saved_runs = [baseline]
        for engine in engines:
            run = self._train(engine.name, replace(settings, engine=engine))
            saved_runs.append(run)
            yield Check(f"two ranks, engine={engine.name}", _compare_runs(run, baseline), ROUNDING_TOLERANCE)
        if errors := [error for error in map(self._measure_reload_error, saved_runs) if error is not None]:
            yield Check("model/, read back", max(errors), ROUNDING_TOLERANCE)
        yield self._check_resume(engines[-1] if engines else settings.engine)

    def _check_resume(self, engine: EngineSettings) -> Check:
        settings = replace(self._with_dropout, engine=engine)
        uninterrupted = self._train("uninterrupted", settings)
        resumed = self._train("resumed", settings.changed("run", resume=str(uninterrupted.checkpoint(1))))
        is_exact = engine.device == "cpu"
        difference = _compare_runs(resumed, uninterrupted, all_metrics=is_exact)
        tolerance = 0 if is_exact else ROUNDING_TOLERANCE
        return Check(f"interrupted after step 1, engine={engine.name}", difference, tolerance)

    def _engines(self) -> list[EngineSettings]:
        """Returns the engines to run on two ranks. For `auto`, which never shards a tiny model, that is each choice."""
        if ONE_PROCESS in self._without_dropout.needs():
            return []
        engine = self._engine.model_copy(update={"processes": 2})
        if engine.cp_size > 2:
            engine = engine.model_copy(update={"context_parallel": 2})
        if engine.get_shard_size(2) != 2:
            engine = engine.model_copy(update={"shard_size": None})
        if engine.name != "auto":
            return [engine]
        fsdp = FsdpSettings(**dict(engine) | {"name": "fsdp"})
        ddp = DdpSettings(name="ddp", processes=2, device=engine.device, context_parallel=engine.cp_size)
        return [fsdp] if fsdp.offload else [ddp, fsdp]

    def _train(self, name: str, settings: Settings) -> RunFolder:
        settings = settings.changed("run", dir=str(self._folder / name))
        with suppress_logs():
            if settings.engine.processes:
                self._train_in_subprocesses(settings)
            else:
                train(settings)
        return settings.run.folder

    def _use_tiny_models(self, settings: Settings, spec: RunSpec, *, dropout: bool) -> Settings:
        """Returns the settings with tiny models in place of the policy and of every auxiliary model."""
        folder = self._folder / ("models-with-dropout" if dropout else "models")
        policy = spec.meta_model
        # The policy's own tokenizer already has model.new_tokens, which the runs will add again.
        tokenizer = policy.tokenizer if policy.source.embedding else load_tokenizer(policy.source)
        settings = settings.changed(
            "model",
            name=str(save_tiny_model(policy, tokenizer, folder / "policy", seed=0, dropout=dropout)),
            revision=None,
            adapters=[],
            expand_layers=min(settings.model.expand_layers, 1),
            tokenizer=None,
            tokenizer_revision=None,
            config={},
            vocab_size=None,
            transfer=TransferSettings(),
            **dict.fromkeys(VISION_ENCODER_KEYS),
        )
        for seed, (name, model) in enumerate(spec.aux_meta_models.items(), start=1):
            path = save_tiny_model(model, model.tokenizer, folder / name, seed, dropout=False)
            settings = replace(settings, stage=settings.stage.with_aux_model(name, str(path)))
        settings = settings.changed("method", **settings.method.verify_overrides())
        if not dropout and hasattr(settings.method, "dropout"):
            settings = settings.changed("method", dropout=0.0)
        return settings.changed("data", cache_dir=str(self._folder / "cache"))


def _shorten(settings: Settings) -> Settings:
    """Returns the user's settings for a few fp32 steps in one process, without evaluation."""
    data_values = settings.data.defaults(*HELD_OUT_LOCATION_KEYS) | {"max_examples": STEPS * BATCH_SIZE}
    sources = {name: source.model_copy(update=data_values) for name, source in settings.data.sources.items()}
    settings = settings.changed(
        "data", **data_values, eval_fraction=0.0, test_fraction=0.0, eval_source=EvalSourceSettings(), sources=sources
    )
    settings = settings.changed("stage", **settings.stage.verify_overrides())
    settings = settings.changed("schedule", warmup=min(settings.schedule.warmup, 1.0))
    settings = settings.changed(
        "train",
        precision="fp32",
        max_steps=STEPS,
        batch_size=min(settings.train.batch_size, BATCH_SIZE),
        log_every=1,
        save_every=1,
        keep_checkpoints=None,
    )
    return replace(
        settings,
        engine=DdpSettings(name="ddp", device=settings.engine.device),
        sampler=LocalSamplerSettings(),
        cluster=LocalSettings(name="local"),
        logger=NoLoggerSettings(name="none"),
        eval=EvalSettings(),
        run=RunSettings(),
    )


def _compare_runs(run: RunFolder, baseline: RunFolder, *, all_metrics: bool = False) -> float:
    """Returns the largest relative difference in any step's metrics, or in the final weights or optimizer state."""
    values = _read_compared_metrics(run, all_metrics)
    expected = _read_compared_metrics(baseline, all_metrics)
    if values.keys() != expected.keys():  # one run stopped earlier, or skipped an update
        return math.inf
    differences = [
        abs(values[key] - value) / (abs(value) if abs(value) > ZERO else 1) for key, value in expected.items()
    ]
    last_step = baseline.checkpoint_steps()[-1]
    if last_step in run.checkpoint_steps():  # it has none if a callback stopped both where it was resumed
        parts = Checkpoint.open(run.checkpoint(last_step)).parts
        expected_parts = Checkpoint.open(baseline.checkpoint(last_step)).parts
        # Adam hides an error in the gradient's scale from the weights, but not from its own state.
        differences += [_compare_tensors(parts[name], expected_parts[name]) for name in ("weights", "optimizer")]
    return max(differences)


def _read_compared_metrics(run: RunFolder, all_metrics: bool) -> dict[tuple[float, str], float]:
    """Returns the loss, the gradient norm and the callbacks' metrics, by step and name. Timings are never compared.

    The other training metrics are included only on request: rounding can flip an accuracy, or swamp a value near zero.
    """
    return {
        (line["step"], name): value
        for line in run.read_metrics()
        for name, value in line.items()
        if not name.startswith("perf/")
        and (all_metrics or name in ("train/loss", "train/grad_norm") or not name.startswith("train/"))
    }


def _compare_tensors(state: State, expected: State) -> float:
    """Returns the distance between two parts of checkpoints, divided by the norm of the expected one."""
    keys = [key for key, value in expected.items() if _is_continuous(key, value)]
    distance = math.hypot(*(float((state[key] - expected[key]).norm()) for key in keys))
    norm = math.hypot(*(float(expected[key].norm()) for key in keys))
    return distance / (norm or 1)


def _is_continuous(key: str, value: object) -> bool:
    """Returns False for a count, an index, and the codes of 8-bit optimizer state."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and not key.endswith("/step")
