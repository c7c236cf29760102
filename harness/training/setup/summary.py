"""The lines that say what is about to be trained."""

import math
import statistics
from collections.abc import Collection, Iterator

from harness.data.dataset import Dataset
from harness.distributed.context import DistContext
from harness.distributed.devices import get_device_name
from harness.models.io.sources import ModelSource
from harness.settings.aggregate import Settings
from harness.tracking.metric_names import infer_mode
from harness.training.setup.model_kinds.embedding import describe_losses
from harness.training.setup.prepare_model import PreparedModel
from harness.training.setup.resume import ResumeState
from harness.training.setup.run_spec import RunSpec

SPLIT_PURPOSES = {"train": "to train on", "eval": "to validate on", "test": "to test on"}
MIN_TOKENS_PER_GPU = 1000
"""By count, an H100 runs about this many tokens of an 8B model in the time that the CPU needs to launch the kernels."""
SAMPLED_STEPS = 4


def format_summary(prepared: PreparedModel, resumed: ResumeState | None) -> list[str]:
    return [f"{label:<7} {text}" for label, text in _describe_run(prepared, resumed)]


def _describe_run(prepared: PreparedModel, resumed: ResumeState | None) -> Iterator[tuple[str, str]]:
    spec = prepared.spec
    settings = spec.settings
    yield "model", describe_model(prepared.policy.source)
    yield "method", describe_method(settings, **prepared.count_parameters())
    yield from (("data", line) for line in describe_data(spec.dataset))
    if settings.stage.requirements().head == "embedding":
        yield from (("loss", line) for line in describe_losses(settings, spec.dataset))
    yield "steps", describe_steps(spec)
    if settings.eval.affects_training:
        monitor = settings.eval.monitor
        best = "lowest" if (settings.eval.mode or infer_mode(monitor)) == "min" else "highest"
        yield "eval", f"watching for the {best} {monitor}, and keeping the {settings.eval.keep} weights"
    device = f"{prepared.ranks.world_size} x {get_device_name(prepared.ranks.device)}, {settings.train.precision}"
    if budget := settings.train.micro_batch_tokens:
        device += f", micro-batches of up to {budget:,} tokens"
    yield "device", device
    if savings := describe_memory_savings(settings):
        yield "savings", savings
    yield "engine", f"{prepared.engine.name}, {prepared.engine_reason}"
    yield "run", str(settings.run.dir)
    if resumed and resumed.checkpoint:
        yield "run", f"Resuming from {resumed.checkpoint.folder}"


def describe_memory_savings(settings: Settings) -> str:
    """Returns the ways in which the run saves the memory of activations. It is empty if there are none."""
    ways = {
        "gradient checkpointing": settings.train.gradient_checkpointing,
        "the layers' inputs in CPU memory": settings.train.offload_activations,
        f"each row split over {settings.engine.cp_size} ranks": settings.engine.cp_size > 1,
    }
    return ", ".join(way for way, is_used in ways.items() if is_used)


def describe_model(source: ModelSource) -> str:
    names = " + ".join(repository.name for repository in source.repositories)
    vlm = source.expansion.vlm
    if not vlm:
        return names
    encoders = " and ".join(encoder.name for encoder in vlm.towers)
    return f"{names}, attached to {encoders} by a new {vlm.connector}"


def describe_method(settings: Settings, trainable: int, total: int) -> str:
    bits = settings.model.quantization.bits
    base = f", on a base in {bits} bits" if bits else ""
    return (
        f"{settings.method.display_name}: {trainable:,} of {total:,} parameters train ({trainable / total:.2%}){base}"
    )


def describe_steps(spec: RunSpec) -> str:
    settings = spec.settings
    epochs = spec.batches.epochs_at(spec.total_steps)
    length = f"{spec.total_steps:,} of {settings.stage.name} (epochs {epochs:.3g}, batch {settings.train.batch_size})"
    return f"{length}, {settings.optimizer.display_name} at {settings.optimizer.lr:g}, {settings.schedule.name}"


def describe_data(dataset: Dataset, roles: Collection[str] = tuple(SPLIT_PURPOSES)) -> Iterator[str]:
    """Yields a line for each source of these splits, and then their sizes."""
    for origin, table in dataset.tables:
        if origin.role not in roles:
            continue
        report = table.report
        dropped = f"{sum(report['dropped'].values()):,} dropped"
        if reasons := ", ".join(f"{count:,} {reason}" for reason, count in report["dropped"].items()):
            dropped += f" ({reasons})"
        yield f"{origin.resolved.name}: {report['kept']:,} rows kept ({report['cut']:,} cut), {dropped}"
    yield _describe_counts({role: dataset.size(role) for role in roles if dataset.size(role)})
    if images := dataset.image_count("train"):
        yield f"{images:,} images in the training rows"
    prompts = {role: sum(len(part.rows) for part in parts) for role, parts in dataset.prompts.items() if parts}
    if prompts:
        yield f"prompts within data.max_length: {_describe_counts(prompts)}"


def _describe_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {SPLIT_PURPOSES[role]}" for role, count in counts.items())


def describe_idle_gpus(spec: RunSpec, ranks: DistContext) -> str | None:
    """Returns a warning if a step gives each GPU too few tokens to keep it busy. Sampled tokens are not known yet."""
    if ranks.device.type != "cuda" or spec.settings.stage.requirements().sampling or not spec.total_steps:
        return None
    batches = map(spec.batches.at, range(1, min(SAMPLED_STEPS, spec.total_steps) + 1))
    lengths = [sum(len(ids) for ids, _ in example.sequences) for batch in batches for example in batch]
    tokens_per_example = statistics.fmean(lengths) / ranks.world_size
    tokens = spec.settings.train.batch_size * tokens_per_example
    if tokens * ranks.runs_per_gpu >= MIN_TOKENS_PER_GPU:
        return None
    remedies = [f"raise train.batch_size to {math.ceil(MIN_TOKENS_PER_GPU / tokens_per_example)} or more"]
    remedies.append("use fewer GPUs" if ranks.world_size > 1 else "set cluster.runs_per_gpu in a local sweep")
    return (
        f"A step gives each GPU about {tokens:,.0f} tokens, which is probably too few to keep it busy. "
        f"For more tokens a second, {', or '.join(remedies)}."
    )
