"""Builds the complete objects of a run: `build_runtime` for every command, and `build_trainer` on top of it."""

import logging
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from harness.core.callback import Callback, CallbackContext
from harness.core.logger import Logger, PruneCallback
from harness.core.settings.capabilities import ONE_FORWARD
from harness.core.stage import Stage
from harness.core.types import Stateful
from harness.data.chat.renderer import get_completion_ending
from harness.distributed.devices import get_device_name
from harness.engines.base import Engine
from harness.engines.ddp import OptimizerInBackwardEngine
from harness.engines.precision import PRECISIONS
from harness.execution.aux_models import AuxLoadingContext
from harness.execution.caching.precomputing import Precomputation
from harness.execution.caching.reference import ReferenceLogProbCache
from harness.execution.executor import AuxModel, Executor, LayerCache, Retries
from harness.execution.stage_context import RunStageContext
from harness.execution.tbptt import TbpttExecutor
from harness.execution.vllm.sampler import SamplingJob, VllmSampler
from harness.execution.vllm.setup import build_server_sampler
from harness.models.fused.compile import compile_blocks
from harness.models.gradient_checkpointing import supports_gradient_checkpointing
from harness.models.packing.collate import PackedCollator
from harness.models.param_kinds import get_param_kinds
from harness.models.policy import Policy
from harness.optim.lr_scales import BackboneLrScale, build_lr_scales
from harness.optim.lr_scheduler import LrScheduler
from harness.settings import plugins
from harness.settings.aggregate import Settings
from harness.settings.evaluation import EvalSettings
from harness.stages.router_loss import WithRouterLoss
from harness.storage.checkpoint import Checkpoint
from harness.storage.example_files import ExampleFiles
from harness.tracking.metrics import NoLogger
from harness.training.callbacks.callback_list import CallbackList
from harness.training.callbacks.early_stopping import EarlyStopping
from harness.training.callbacks.profiler import Profiler
from harness.training.callbacks.pruning import Pruner
from harness.training.callbacks.run_recorder import RunRecorder
from harness.training.callbacks.throughput import ThroughputMonitor, get_peak_tflops
from harness.training.callbacks.user_callbacks import build_user_callbacks
from harness.training.checkpointer import Checkpointer, check_state
from harness.training.evaluation.evaluator import Evaluator
from harness.training.flops import FlopCounter
from harness.training.runtime import Runtime
from harness.training.setup.caching import build_fixed_layout, cache_frozen_layers
from harness.training.setup.executors import build_executor, build_executor_on_path, prepare_forward_path
from harness.training.setup.preflight import check_can_split_rows
from harness.training.setup.prepare_model import PreparedModel, load_initial_policy, make_cpu_offload
from harness.training.setup.run_spec import RunSpec
from harness.training.signals import SignalHandler
from harness.training.state import ModelState, OptimizerState, TrainState, restore_added_frozen
from harness.training.trainer import Trainer

log = logging.getLogger(__name__)


def build_runtime(
    spec: RunSpec,
    engine: Engine,
    place_policy: Callable[[], Engine],
    signals: SignalHandler,
    *,
    train_steps: range | None,
    example_files: ExampleFiles,
    logger: Logger,
) -> Runtime:
    """Loads the auxiliary models, places the policy, and builds the stage and the evaluator around them.

    `engine` has no model yet, and says whether to shard and in which precision. `place_policy` returns the engine
    that holds the policy; it is called once the models that only precompute scores have freed the device again.
    `train_steps` are the steps still to train, with a policy as it is at step 0. None evaluates a saved result.
    """
    aux_models = spec.aux_models
    loading = AuxLoadingContext(
        engine,
        make_cpu_offload(spec, engine.ranks),
        make_executor=partial(build_executor, spec),
        load_initial_policy=lambda: load_initial_policy(spec, spec.build_method(spec.settings.method), engine.ranks),
    )
    layout = build_fixed_layout(spec, train_steps)
    fast_path = spec.settings.model.fast_path
    precomputed = Precomputation(aux_models, loading, layout, signals.check, fast_path, spec.max_sequence_length)
    precomputed.run_apart(with_initial_policy=train_steps is None)
    placed = place_policy()
    forward_path = prepare_forward_path(spec, placed)
    executor = build_executor_on_path(spec, placed, forward_path)
    layer_cache = None
    if train_steps is None:
        resident = aux_models.load_for_evaluation(loading)
    else:
        check_can_split_rows(spec.settings, forward_path.padding_reason)
        if spec.settings.train.compile:
            _compile_blocks(executor)
        precomputed.run_with_policy(executor)
        layer_cache = cache_frozen_layers(spec, executor, layout, signals.check)
        resident = aux_models.load_for_training(loading, executor)
    services = _build_stage_context(
        spec, executor, precomputed.log_probs, {**resident, **precomputed.top_k}, layer_cache, logger
    )
    stage = _build_stage(spec.settings, services)
    evaluator = Evaluator.from_settings(
        _get_eval_settings(spec.settings),
        spec.dataset,
        spec.batches,
        stage,
        services,
        signals,
        files=example_files,
        build_executor=partial(build_executor, spec, placed),
    )
    if spec.settings.stage.requirements().tbptt:
        reason = "the stage runs its examples in chunks"
        forward_path = replace(forward_path, collator=services.executor.collator, padding_reason=reason)
    return Runtime(spec.batches, stage, services, services.executor, evaluator, signals, forward_path)


def build_trainer(
    prepared: PreparedModel,
    signals: SignalHandler,
    checkpoint: Checkpoint | None = None,
    *,
    recorder: RunRecorder | None = None,
    should_prune: PruneCallback | None = None,
) -> Trainer:
    """Returns a trainer that stands at the checkpoint, or at step 0. Without a recorder, it logs nothing."""
    spec = prepared.spec
    settings = spec.settings
    first_step = checkpoint.step + 1 if checkpoint else 1
    lr_scheduler = _build_lr_scheduler(spec, prepared.policy)
    flops = FlopCounter(prepared.policy)  # it counts the weights before they are sharded
    if checkpoint:
        restore_added_frozen(prepared.policy, checkpoint)
    engine = _build_engine(prepared)

    def place_policy() -> Engine:
        train = settings.train
        engine.prepare(prepared.policy, lr_scheduler.build_optimizer, train.max_grad_norm, train.max_grad_value)
        return engine

    runtime = build_runtime(
        spec,
        engine,
        place_policy,
        signals,
        train_steps=range(first_step, spec.total_steps + 1),
        example_files=ExampleFiles(settings.run.folder),
        logger=recorder or NoLogger(),
    )
    spec.method.start(engine.policy, lambda: engine.optimizer)
    state = TrainState(unlogged={})
    throughput = _build_throughput_monitor(prepared, flops, runtime.executor)
    early_stopping = EarlyStopping(settings.eval, state)
    user_callbacks = build_user_callbacks(spec.callback_classes, _build_callback_context(spec, engine))
    checkpointer = _build_checkpointer(spec, runtime, state, throughput, early_stopping, user_callbacks)
    if checkpoint:
        engine.enter_phase(spec.method.phase(max(checkpoint.step, 1)))
        checkpointer.restore(checkpoint)

    callbacks: list[Callback] = [throughput, early_stopping]
    if settings.train.profile_steps and engine.ranks.is_main:
        traces = settings.run.folder.traces
        callbacks.append(Profiler(settings.train.profile_steps, first_step, spec.total_steps, traces))
    if recorder:
        callbacks.append(recorder)
    callbacks += user_callbacks.values()
    if should_prune:
        others = CallbackList(tuple(callbacks), engine.ranks)
        callbacks.append(Pruner(should_prune, spec.total_steps, others.should_stop, engine.ranks))
    callback_list = CallbackList(callbacks, engine.ranks)
    return Trainer(settings.train, runtime, spec.method, lr_scheduler, checkpointer, callback_list, state)


def _get_eval_settings(settings: Settings) -> EvalSettings:
    """A monitored metric that only the stage can know is evaluated at step 0, so that a typo stops the run early."""
    evaluation = settings.eval
    if evaluation.affects_training and not settings.is_known_metric(evaluation.monitor):
        return evaluation.with_values({"at_start": True})
    return evaluation


def _compile_blocks(executor: Executor) -> None:
    if isinstance(executor.collator, PackedCollator):
        compile_blocks(executor.engine.policy.decoder_blocks())
    else:
        log.warning("train.compile has no effect on the padded path.")


def _build_stage_context(
    spec: RunSpec,
    policy_executor: Executor,
    precomputed: Mapping[str, ReferenceLogProbCache],
    aux_models: Mapping[str, AuxModel],
    layer_cache: LayerCache | None,
    logger: Logger,
) -> RunStageContext:
    settings = spec.settings
    requirements = settings.stage.requirements()
    engine = policy_executor.engine
    executor: Executor
    if requirements.tbptt:
        executor = TbpttExecutor(engine, policy_executor.token_budget, requirements.tbptt, aux_models)
    else:
        is_undecided = settings.train.gradient_checkpointing is None
        retries = Retries(
            are_allowed=ONE_FORWARD not in settings.method.needs(),
            may_recompute=is_undecided and supports_gradient_checkpointing(engine.policy.lm),
        )
        budget = policy_executor.token_budget
        executor = Executor(engine, policy_executor.collator, budget, aux_models, retries, layer_cache)
    sampling = requirements.sampling
    return RunStageContext(
        executor,
        settings.seed,
        settings.train.batch_size,
        spec.total_steps,
        precomputed,
        end_tokens=_get_stop_token_ids(settings, engine.policy),
        sampling=sampling,
        batches=spec.batches,
        server=build_server_sampler(settings.sampler, executor, _describe_sampling_job(spec, engine.policy)),
        logger=logger,
    )


def _describe_sampling_job(spec: RunSpec, policy: Policy) -> SamplingJob:
    settings = spec.settings
    folder = settings.run.folder
    sampling = settings.stage.requirements().sampling
    lengths = [spec.max_sequence_length] if sampling else []
    if settings.eval.metrics:
        lengths.append(spec.dataset.longest_prompt() + settings.eval.sampling_spec(settings.stage).added_tokens)
    longest = min(max(lengths, default=0), policy.max_positions or sys.maxsize)
    name = str(folder.path) if policy.ever_trainable_names() else uuid.uuid4().hex  # a run has many evaluations
    return SamplingJob(name, longest, sampling, spec.cache, folder.server_log_file)


def _get_stop_token_ids(settings: Settings, policy: Policy) -> list[int]:
    """Returns the tokens that end a completion, or none for a run that never samples."""
    if settings.stage.requirements().sampling or settings.eval.metrics:
        return list(get_completion_ending(policy.tokenizer, policy.lm.generation_config.eos_token_id).tokens)
    if settings.eval.samples.prompts and policy.tokenizer.eos_token_id is not None:
        return [policy.tokenizer.eos_token_id]
    return []


def _build_stage(settings: Settings, services: RunStageContext) -> Stage:
    stage: Stage = settings.stage.build(services)
    return WithRouterLoss(stage, settings.model.router_loss) if settings.model.router_loss else stage


def _build_engine(prepared: PreparedModel) -> Engine:
    method = prepared.spec.method
    precision = PRECISIONS[prepared.spec.settings.train.precision]
    if any(method.plan(name, parameter).eager for name, parameter in prepared.policy.trainable_parameters()):
        return OptimizerInBackwardEngine(prepared.engine, prepared.ranks, precision)
    engine: Engine = prepared.engine.build(prepared.ranks, precision)
    return engine


def _build_lr_scheduler(spec: RunSpec, policy: Policy) -> LrScheduler:
    settings = spec.settings
    transfer = settings.model.transfer
    backbone = None
    if transfer.backbone_lr_scale is not None:
        backbone = BackboneLrScale(transfer.backbone_lr_scale, transfer.backbone_lr_steps, transfer.full_lr_kinds())
    scales = build_lr_scales(get_param_kinds(policy), settings.optimizer, spec.total_steps, backbone)
    return LrScheduler(
        settings.optimizer, settings.schedule, spec.method, spec.total_steps, policy.get_component, scales
    )


def _build_throughput_monitor(prepared: PreparedModel, flops: FlopCounter, executor: Executor) -> ThroughputMonitor:
    peak_tflops = get_peak_tflops(get_device_name(prepared.ranks.device), prepared.spec.settings.train.precision)
    cached_layers = executor.layer_cache.count if executor.layer_cache else 0
    count = partial(flops.count, collator=executor.collator, cached_layers=cached_layers)
    return ThroughputMonitor(prepared.ranks, count, peak_tflops)


def _build_callback_context(spec: RunSpec, engine: Engine) -> CallbackContext:
    return CallbackContext(
        engine.policy,
        spec.settings.run.folder.path,
        spec.total_steps,
        engine.ranks.is_main,
        weights=partial(engine.gather_weights, engine.policy.ever_trainable_names()),
        gradients=engine.gather_gradients,
    )


def _build_checkpointer(
    spec: RunSpec,
    runtime: Runtime,
    state: TrainState,
    throughput: ThroughputMonitor,
    early_stopping: EarlyStopping,
    user_callbacks: Mapping[str, Callback],
) -> Checkpointer:
    check_state("stage", runtime.stage)
    check_state("method", spec.method)
    for callback in user_callbacks.values():
        check_state(f"callback {type(callback).__name__}", callback)
    # Stored checkpoints hold these names, so they cannot change.
    parts: dict[str, Stateful] = {
        "position": state,
        "weights": ModelState(runtime.engine),
        "optimizer": OptimizerState(runtime.engine),
        "engine": runtime.engine,
        "executor": runtime.executor,
        "method": spec.method,
        "stage": runtime.stage,
        "meter": throughput,
        "watch": early_stopping,
        **user_callbacks,
    }
    if isinstance(server := runtime.services.server, VllmSampler) and server.lag:
        parts["sampler"] = server
    settings = spec.settings
    description = spec.describe() | {"config": settings.to_dict(), "plugins": plugins.versions(settings)}
    return Checkpointer(
        settings.run.folder, parts, description, settings.train, runtime.engine.ranks, early_stopping, spec.cache
    )
