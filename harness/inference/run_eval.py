"""`harness eval`: evaluates the `model/` of a finished run, or any other model, and records the metrics."""

import logging
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from harness.core.errors import UserError
from harness.data.sources.split_sources import HELD_OUT, ROLES
from harness.distributed.context import DistContext, init_distributed
from harness.distributed.devices import check_gpus_are_usable
from harness.engines.base import Engine
from harness.engines.precision import PRECISIONS, allow_tf32, choose_precision
from harness.engines.settings import DdpSettings, EngineSettings, FsdpSettings
from harness.execution.aux_models import build_frozen_engine
from harness.execution.vllm.setup import check_server_can_start
from harness.inference.engine_choice import choose_engine_by_size
from harness.inference.trained_model import TrainedModel
from harness.settings.aggregate import Settings
from harness.settings.evaluation import GENERATION_KEYS, EvalSettings
from harness.storage.atomic import file_lock
from harness.storage.cache import hash_json
from harness.storage.example_files import ExampleFiles
from harness.storage.run_folder import JsonObject
from harness.tracking.metric_names import LM_EVAL_PREFIX, LM_EVAL_SPLIT
from harness.tracking.metrics import NoLogger
from harness.training.callbacks.run_recorder import utc_now
from harness.training.failures import explain_out_of_memory
from harness.training.saving.final_model import make_probe_runner
from harness.training.setup.build import build_runtime
from harness.training.setup.eval_spec import load_eval_spec
from harness.training.setup.prepare_model import make_cpu_offload
from harness.training.setup.provenance import describe_environment
from harness.training.setup.run_spec import RunSpec
from harness.training.setup.summary import describe_data
from harness.training.signals import SignalHandler

log = logging.getLogger(__name__)


def evaluate(
    settings: Settings, label: str | None, overrides: Sequence[str], bases: Sequence[str], model: str | None = None
) -> None:
    """Evaluates a run. `settings` are its own with the `overrides` applied; `bases` are as for `TrainedModel.open`.

    Given a `model`, it evaluates that, and makes a run folder without training for the results.
    """
    folder = settings.run.folder
    with init_distributed(settings.engine.device, settings.engine.processes) as ranks, explain_out_of_memory():
        record = ranks.run_on_main(lambda: folder.read_record() if folder.holds_run() else None)
        model = model or (record or {}).get("evaluated_model")
        settings = _fit_groups_to_ranks(settings, ranks.world_size)
        ranks = ranks.with_context_parallel(settings.engine.cp_size)
        settings = settings.changed("train", precision=choose_precision(settings.train.precision, ranks.device).name)
        check_gpus_are_usable(ranks.device, settings.engine.device, settings.cluster)
        allow_tf32(settings.train.tf32, ranks.device)
        trained = ranks.main_process_first(
            lambda: TrainedModel.open(model or str(folder.path), settings.model.trust_remote_code, bases)
        )
        spec = ranks.main_process_first(lambda: load_eval_spec(settings, trained.source, record))
        record = record or _create_record(spec, str(model), ranks)
        labels = _choose_labels(spec, record, label)
        if not labels and not settings.eval.lm_eval:
            raise UserError(
                f"{model or folder.path} has nothing to be evaluated on. Set data.test_path or eval.lm_eval."
            )
        ranks.run_on_main(lambda: check_server_can_start(settings.sampler, spec.meta_model))
        for line in describe_data(spec.dataset, HELD_OUT if model else ROLES):
            log.info("%s", line)
        metrics = _compute_metrics(spec, trained, ranks, record)
        names = {name: _add_label(name, labels.get(name.partition("/")[0], label)) for name in metrics}
        data = spec.dataset.describe()
        evaluation = {
            "when": utc_now(),
            "overrides": list(overrides),
            "data": data,
            "labels": labels | ({LM_EVAL_SPLIT: label} if settings.eval.lm_eval else {}),
            **describe_environment(ranks, settings),
            "metrics": {names[name]: value for name, value in metrics.items()},
        }
        conditions = {names[name]: _hash_conditions(name, settings.eval, data["splits"]) for name in metrics}
        ranks.run_on_main(lambda: _add_to_record(settings, record, evaluation, conditions))


def _create_record(spec: RunSpec, model: str, ranks: DistContext) -> JsonObject:
    """Returns the record of a run that trains nothing, and only holds the evaluations of a model."""
    times = {"started": utc_now(), "ended": utc_now(), "schedule_changes": []}
    own = {
        "status": "finished",
        "id": uuid.uuid4().hex[:16],
        "evaluated_model": model,
        "model_step": 0,
        "engine": "auto",
    }
    return own | times | spec.describe() | describe_environment(ranks, spec.settings) | {"metrics": {"step": 0}}


def _compute_metrics(spec: RunSpec, trained: TrainedModel, ranks: DistContext, record: JsonObject) -> dict[str, float]:
    settings = spec.settings
    engine_settings = _choose_engine(settings.engine, record["engine"], ranks)
    if "evaluated_model" in record:
        precision = PRECISIONS[settings.train.precision]
        engine_settings = choose_engine_by_size(settings.engine, trained, spec.meta_model, precision, ranks)
    engine: Engine = engine_settings.build(ranks, PRECISIONS[settings.train.precision])
    number = len(record.get("evaluations", ())) + 1

    def place_policy() -> Engine:
        offload = make_cpu_offload(spec, ranks)
        policy = ranks.main_process_first(lambda: trained.load_on_cpu(offload, quantizing_on=ranks.device))
        return build_frozen_engine(policy, engine)

    runtime = build_runtime(
        spec,
        engine,
        place_policy,
        SignalHandler(ranks),
        train_steps=None,
        example_files=ExampleFiles(settings.run.folder, number),
        logger=NoLogger(),
    )
    if trained.probe:
        trained.compare(runtime.engine.policy, make_probe_runner(runtime.engine))
    step = record["model_step" if "model_step" in record else "total_steps"]
    with closing(runtime):
        return runtime.evaluator.evaluate("eval", step) | runtime.evaluator.evaluate_final(step)


def _fit_groups_to_ranks(settings: Settings, world_size: int) -> Settings:
    """The run's groups of ranks need not suit the devices that evaluate it."""
    if world_size % settings.engine.cp_size:
        settings = settings.changed("engine", context_parallel=1)
    if world_size % settings.engine.get_shard_size(world_size):
        settings = settings.changed("engine", shard_size=None)
    return settings


def _choose_engine(settings: EngineSettings, trained_with: str, ranks: DistContext) -> EngineSettings:
    """Resolves `engine=auto`, so that the model is sharded if it was in training."""
    if settings.name != "auto":
        return settings
    if trained_with == "fsdp" and (ranks.world_size > 1 or settings.offloads):
        return FsdpSettings(**dict(settings) | {"name": "fsdp"})
    return DdpSettings(name="ddp", device=settings.device)


def _choose_labels(spec: RunSpec, record: JsonObject, label: str | None) -> dict[str, str | None]:
    """Returns a label for each split that has examples. Other data than the run's own is labelled by its file."""
    own_hashes = dict(record["data"].get("splits", {}))
    for evaluation in record.get("evaluations", ()):
        for role in HELD_OUT:
            if f"{role}/loss" in evaluation["metrics"]:
                # The first evaluation on a split that the run lacked counts as the run's own.
                own_hashes.setdefault(role, evaluation["data"]["splits"][role])
    hashes = spec.dataset.describe()["splits"]
    labels = {}
    for role in HELD_OUT:
        if role in hashes:
            is_own = own_hashes.get(role, hashes[role]) == hashes[role]
            file_stem = Path(spec.dataset.parts[role][0].origin.resolved.name).name.split(".")[0]
            labels[role] = label or (None if is_own else file_stem)
    return labels


def _add_label(metric: str, label: str | None) -> str:
    split, _, name = metric.partition("/")
    return f"{split}/{label}/{name}" if label else metric


def _hash_conditions(metric: str, settings: EvalSettings, split_hashes: Mapping[str, str]) -> str:
    """Returns a hash of the data and limits behind a metric. Two values are comparable only if it is the same."""
    if metric.startswith(LM_EVAL_PREFIX):
        return hash_json(settings.max_examples, settings.lm_eval_shots, settings.lm_eval_chat)[:16]
    split_hash = split_hashes[metric.partition("/")[0]]
    if metric.rpartition("/")[2] in settings.metric_names:  # it scores generated text
        further = {key: getattr(settings, key) for key in settings.changed_keys(*GENERATION_KEYS)}
        return hash_json(split_hash, settings.max_examples, settings.max_new_tokens, *further.items())[:16]
    return split_hash


def _add_to_record(
    settings: Settings, first_record: JsonObject, evaluation: JsonObject, conditions: Mapping[str, str]
) -> None:
    """Adds the evaluation to `run.json`. Metrics that training logged stay, since a selection may rest on them."""
    folder = settings.run.folder
    logged = {name for line in folder.read_metrics() for name in line}
    added = {name: condition for name, condition in conditions.items() if name not in logged}
    with file_lock(folder.lock_file, wait=True):
        if not folder.holds_run():
            folder.write_config(settings.to_dict())
        record = folder.read_record() if folder.holds_run() else first_record
        evaluations = record.get("evaluations", [])
        previous = {name: condition for each in evaluations for name, condition in each["conditions"].items()}
        if replaced := [name for name, condition in added.items() if previous.get(name, condition) != condition]:
            log.warning(
                "%s was measured on other rows or limits before, and is replaced. --name keeps both.", replaced[0]
            )
        record["metrics"] |= {name: evaluation["metrics"][name] for name in added}
        folder.write_record(record | {"evaluations": [*evaluations, {**evaluation, "conditions": added}]})
