"""Plans a run's memory on devices that need not be present."""

import copy
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from harness.core.errors import CannotPlanError, UserError
from harness.core.method import Method, Phase
from harness.core.requirements import StageRequirements
from harness.core.settings.base import import_implementation
from harness.core.settings.capabilities import ONE_FORWARD, WHOLE_LAYERS
from harness.core.settings.sampler import VllmSettings
from harness.core.types import Example, Tokens
from harness.data.sampling.batching import batched
from harness.data.tokenization.embedding import split_into_texts
from harness.distributed.devices import DeviceSpec
from harness.engines.auto import resolve_auto_engine
from harness.engines.base import Engine
from harness.engines.precision import PRECISIONS, choose_precision
from harness.engines.settings import ContextParallelSettings, ShardingSettings
from harness.execution.executor import get_token_budget
from harness.execution.generation.local_sampler import LocalSampler
from harness.execution.micro_batches import shard_micro_batches
from harness.methods.application import apply_method
from harness.models.adapters.weight_deltas import attach_saved_adapter
from harness.models.gradient_checkpointing import supports_gradient_checkpointing
from harness.models.introspection import get_layer_configs
from harness.models.packing import capabilities
from harness.models.packing.collate import PaddedCollator, get_image_ids
from harness.models.policy import Policy
from harness.settings.aggregate import Settings
from harness.settings.compatibility import check_compatibility
from harness.settings.former_defaults import with_values
from harness.training.memory.activations import ActivationEstimator, MicroBatchShape
from harness.training.memory.estimate import DiskEstimate, MemoryEstimate, MemoryEstimator
from harness.training.memory.layer_activations import LayerActivations
from harness.training.setup.prepare_model import add_head, check_lr_settings
from harness.training.setup.run_spec import RunSpec

SAMPLED_STEPS = 100
SAMPLED_PHASES = 2000
USABLE_FRACTION = 0.95  # of a device's memory; the driver and the allocator take the rest
GPU_TOKEN_BUDGETS = (16384, 8192, 4096, 2048, 1024, 512)  # the first that fits is the default
ACTIVATION_MARGIN = 0.5  # added for that choice, since activations are the least certain part
PLAN_ERROR = 0.15  # of the activations. With less room than this, the next way of saving memory is turned on
MAX_CP_SIZE = 64


@dataclass(frozen=True)
class MemoryPlan:
    """What a run would need on some devices."""

    settings: Settings
    """The run's settings, with the precision, the engine and the token budget resolved."""
    devices: DeviceSpec
    trainable: int
    """The number of parameters that train in any phase."""
    total: int
    """The number of all parameters."""
    largest_micro_batch: MicroBatchShape
    memory: MemoryEstimate
    disk: DiskEstimate
    larger_cp_sizes: Sequence[int]
    """The larger values of `engine.context_parallel` that the model, the stage and the engine allow."""
    turned_on: Mapping[str, object] = field(default_factory=dict)
    """The keys that were null, and that the run would set to make the longest example fit."""

    def describe_turned_on(self) -> list[str]:
        return [f"{key}={json.dumps(value)}" for key, value in self.turned_on.items()]

    def has_room(self, margin: float) -> bool:
        """Returns whether the device would hold the run if its activations were larger by this fraction."""
        return self.memory.peak + margin * self.memory.activations <= USABLE_FRACTION * self.devices.memory

    @property
    def fits(self) -> bool:
        return self.has_room(0) and not self.exceeds_cpu_memory

    @property
    def offloaded_per_node(self) -> int:
        """The bytes that all the devices of a node keep in its CPU memory."""
        return self.memory.offloaded * min(self.devices.count, self.devices.per_node)

    @property
    def exceeds_cpu_memory(self) -> bool:
        """Whether more is offloaded than `cluster.mem_gb` asks for."""
        gibibytes = getattr(self.settings.cluster, "mem_gb", None)
        return gibibytes is not None and self.offloaded_per_node > gibibytes * 2**30


class MemoryPlanner:
    """Makes plans for one model and dataset, under the run's own settings or under variations of them."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._adapted: dict[str, tuple[Policy, Method]] = {}
        self._batches = [spec.batches.at(step) for step in range(1, min(spec.total_steps, SAMPLED_STEPS) + 1)]
        if spec.total_steps > SAMPLED_STEPS:  # the longest example may come in any later step
            self._batches.append([self._find_longest_example(), *self._batches[0][1:]])

    def plan(self, settings: Settings, devices: DeviceSpec) -> MemoryPlan:
        """Returns the plan, with as many of the ways to save memory turned on as the longest example needs."""
        if devices.count % settings.engine.cp_size:
            size = settings.engine.cp_size
            raise UserError(f"engine.context_parallel={size} does not divide the {devices.count} devices. Lower it.")
        settings = settings.changed("train", precision=_resolve_precision(settings.train.precision, devices))
        check_compatibility(settings.changed("engine", processes=devices.count))
        plan = self._plan_as_set(settings, devices)
        for key, value in self._list_savings(settings, plan):
            if plan.has_room(PLAN_ERROR):
                break
            turned_on = {**plan.turned_on, key: value}
            plan = replace(self._plan_as_set(with_values(settings, turned_on), devices), turned_on=turned_on)
        return plan

    def can_recompute(self, settings: Settings) -> bool:
        return ONE_FORWARD not in settings.method.needs() and supports_gradient_checkpointing(self._spec.meta_model.lm)

    def _list_savings(self, settings: Settings, first: MemoryPlan) -> Iterator[tuple[str, object]]:
        """Yields the keys that were left null and that save memory, from the one that costs the least time."""
        train = settings.train
        devices = first.devices
        if train.gradient_checkpointing is not False and self.can_recompute(settings):
            if not train.gradient_checkpointing:
                yield "train.gradient_checkpointing", True
            if train.offload_activations is None and devices.are_gpus:
                yield "train.offload_activations", True
        chosen = first.settings.engine
        shards = chosen.get_shard_size(devices.count) if chosen.shards_weights else 1
        if isinstance(settings.engine, ShardingSettings) and not settings.engine.shard_size and shards < devices.count:
            yield "engine.shard_size", devices.count

    def _plan_as_set(self, settings: Settings, devices: DeviceSpec) -> MemoryPlan:
        """Returns the plan. On GPUs, an unset `train.micro_batch_tokens` becomes the largest budget that fits."""
        policy, method = self._get_adapted(settings)
        precision = PRECISIONS[settings.train.precision]
        engine, _ = resolve_auto_engine(settings.engine, policy, precision, devices, settings.model.quantization)
        settings = replace(settings, engine=engine)
        estimator = self._build_estimator(settings, policy, method, devices)
        for budget in _list_token_budgets(settings, devices, self._spec.shared_prefix_length):
            shapes_by_step = list(self._simulate_steps(settings, policy, devices.count // engine.cp_size, budget))
            largest = max((shape for _, shapes in shapes_by_step for shape in shapes), key=lambda shape: shape.tokens)
            memory = estimator.estimate_memory(largest, max(count for count, _ in shapes_by_step))
            has_room = memory.peak + ACTIVATION_MARGIN * memory.activations <= USABLE_FRACTION * devices.memory
            if has_room or largest.tokens > budget:  # an example that runs alone is no smaller under a lower budget
                break
        return MemoryPlan(
            settings=settings.changed("train", micro_batch_tokens=budget),
            devices=devices,
            trainable=sum(policy.get_parameter(name).numel() for name in policy.ever_trainable_names()),
            total=sum(parameter.numel() for parameter in policy.parameters()),
            largest_micro_batch=largest,
            memory=memory,
            disk=estimator.estimate_disk(),
            larger_cp_sizes=self._list_larger_cp_sizes(settings, policy),
        )

    def _build_estimator(
        self, settings: Settings, policy: Policy, method: Method, devices: DeviceSpec
    ) -> MemoryEstimator:
        """Asks the engine, the auxiliary models and the sampler for their bytes."""
        precision = PRECISIONS[settings.train.precision]
        engine_class: type[Engine] = import_implementation(type(settings.engine).implementation)
        engine = engine_class.describe_memory(settings.engine, policy, precision, devices.count)
        aux_models = replace(self._spec, settings=settings).aux_models
        layers = LayerActivations(
            policy,
            itemsize=precision.compute.itemsize,
            autocasts_weights=engine.autocasts_weights,
            on_cpu=not devices.are_gpus,
            has_fused_layers=settings.model.fast_path,
            has_unsharded_layers=WHOLE_LAYERS in settings.engine.offers(),
            is_quantized=bool(settings.model.quantization.bits),
        )
        activations = ActivationEstimator(
            layers,
            gradient_checkpointing=bool(settings.train.gradient_checkpointing),
            offloads=bool(settings.train.offload_activations) and devices.are_gpus,
            cp_size=settings.engine.cp_size,
            aux_widths=tuple(model.config.hidden_size for model in aux_models.list_logit_models()),
        )
        return MemoryEstimator(
            engine,
            method,
            settings.optimizer,
            settings.model.quantization,
            activations,
            aux_weights=aux_models.estimate_weight_bytes(engine),
            sampler_bytes=self._estimate_sampler(settings, policy, devices.count),
            on_gpu=devices.are_gpus,
        )

    def _estimate_sampler(self, settings: Settings, policy: Policy, world_size: int) -> int:
        requirements = settings.stage.requirements()
        if not requirements.sampling or isinstance(settings.sampler, VllmSettings):
            return 0
        prompts_per_rank = math.ceil(requirements.batches_per_step * settings.train.batch_size / world_size)
        max_length = replace(self._spec, settings=settings).max_sequence_length
        dtype = PRECISIONS[settings.train.precision].compute
        return LocalSampler.estimate_bytes(requirements.sampling, policy.config, prompts_per_rank, max_length, dtype)

    def _get_adapted(self, settings: Settings) -> tuple[Policy, Method]:
        """Adapts the model only once for each method, because that is slow for a large one."""
        key = repr(settings.method)
        if key not in self._adapted:
            self._adapted[key] = self._adapt(settings)
        return self._adapted[key]

    def _adapt(self, settings: Settings) -> tuple[Policy, Method]:
        """Returns a policy without weights that has the method applied and is in its largest phase."""
        meta_policy = self._spec.meta_model
        if not hasattr(meta_policy.config, "hidden_size"):
            raise CannotPlanError(
                f"A {meta_policy.config.model_type} model has no single width, and cannot be planned."
            )
        source = meta_policy.source
        policy = meta_policy.with_lm(copy.deepcopy(meta_policy.lm))
        continued = source.last_adapter_config if settings.method.continues_adapter else None
        if continued:
            attach_saved_adapter(policy, continued)
        policy.save_info.needs_own_base = len(source.deltas) > bool(continued) or source.is_expanded
        method = self._spec.build_method(settings.method)
        apply_method(method, policy)
        if not policy.trainable_parameters():
            raise UserError(f"method={settings.method.name} leaves nothing to train.")
        add_head(policy, settings.stage.requirements().head, None)
        if settings.method == self._spec.settings.method:
            check_lr_settings(settings.optimizer, policy)
        policy.enter_phase(self._find_largest_phase(method, policy))
        return policy, method

    def _find_largest_phase(self, method: Method, policy: Policy) -> Phase | None:
        """Returns the phase that freezes the fewest parameters, among those of evenly spaced steps."""
        total_steps = self._spec.total_steps
        steps = [*range(1, total_steps, 1 + total_steps // SAMPLED_PHASES), total_steps]
        phases = {phase.frozen_names: phase for phase in map(method.phase, steps) if phase}
        sizes = {name: parameter.numel() for name, parameter in policy.named_parameters()}

        def count_frozen(phase: Phase) -> int:
            return sum(sizes.get(name, 0) for name in phase.frozen_names)

        return min(phases.values(), key=count_frozen, default=None)

    def _simulate_steps(
        self, settings: Settings, policy: Policy, dp_size: int, budget: int
    ) -> Iterator[tuple[int, list[MicroBatchShape]]]:
        """Yields, for each sampled step, the number of micro-batches on a rank, and the shapes of all ranks' ones."""
        is_packed = self._is_packed(settings, policy)
        requirements = settings.stage.requirements()
        packed = capabilities.choose_packed_layout(policy, allows_dropout=requirements.allows_dropout)
        collator = policy.get_collator(packed if is_packed else PaddedCollator())
        for batch in self._batches:
            examples = [
                trained
                for example in batch[: settings.train.batch_size]
                for trained in _expand_example(example, requirements, budget)
            ]
            per_rank = shard_micro_batches(examples, collator, dp_size, budget)
            shapes = [
                MicroBatchShape(
                    tokens=collator.cost(micro_batch),
                    targets=0 if policy.is_reward_model else sum(example.target_count for example in micro_batch),
                    is_packed=is_packed,
                    is_divisible=len(micro_batch) > 1
                    or (bool(requirements.sampling) and len(micro_batch[0].sequences) > 1),
                    longest=max(len(ids) for example in micro_batch for ids, _ in example.sequences),
                    patches=self._count_patches(micro_batch),
                )
                for micro_batches in per_rank
                for micro_batch in filter(None, micro_batches)
            ]
            yield len(per_rank[0]), shapes

    def _is_packed(self, settings: Settings, policy: Policy) -> bool:
        max_length = replace(self._spec, settings=settings).max_sequence_length
        has_layers = WHOLE_LAYERS in settings.engine.offers()
        return settings.model.fast_path and not capabilities.unsupported_reason(
            policy, max_length, has_unsharded_layers=has_layers
        )

    def _list_larger_cp_sizes(self, settings: Settings, policy: Policy) -> list[int]:
        requirements = settings.stage.requirements()
        can_split = isinstance(settings.engine, ContextParallelSettings) and self._is_packed(settings, policy)
        if not can_split or requirements.head == "embedding" or requirements.tbptt:
            return []
        heads = math.gcd(*(getattr(layer, "num_attention_heads", 1) for layer in get_layer_configs(policy.config)))
        return [size for size in range(settings.engine.cp_size + 1, MAX_CP_SIZE + 1) if heads % size == 0]

    def _count_patches(self, examples: Sequence[Example]) -> int:
        """Returns the number of image patches that the vision encoder gets for these examples."""
        tiler = self._spec.meta_model.tiler
        if not tiler:
            return 0
        images = map(self._spec.dataset.get_image, set(get_image_ids(examples)))
        tiles = sum(tiler.tile_count(image.width, image.height) for image in images)
        return int(max(tiles, 1) * (tiler.side // tiler.config.vision_config.patch_size) ** 2)

    def _find_longest_example(self) -> Example:
        parts = [part for part in self._spec.dataset.parts["train"] if len(part.rows)]
        part = max(parts, key=lambda part: part.table.lengths[part.rows].max())
        return part.table[part.rows[part.table.lengths[part.rows].argmax()]]


def _list_token_budgets(settings: Settings, devices: DeviceSpec, shared_prefix: int) -> Sequence[int]:
    """Returns the values of `train.micro_batch_tokens` to try, from the largest."""
    if devices.are_gpus and not settings.train.micro_batch_tokens:
        return [budget * settings.engine.cp_size for budget in GPU_TOKEN_BUDGETS]
    return [get_token_budget(settings.train.micro_batch_tokens, shared_prefix, on_cpu=True)]


def _expand_example(example: Example, requirements: StageRequirements, budget: int) -> list[Example]:
    """Returns the examples that a stage would run with gradients for this one, with completions at their longest."""
    if requirements.head == "embedding":
        return split_into_texts([example])
    if sampling := requirements.sampling:
        prompt_length = len(example.sequences[0].ids)
        is_completion = np.arange(prompt_length + sampling.added_tokens) >= prompt_length
        # The completions differ from their first token on, and share only the prompt.
        completions = (is_completion.astype(np.int32) * (1 + each) for each in range(sampling.completions_per_prompt))
        per_example = max(1, (budget - prompt_length) // sampling.added_tokens)
        return [
            Example(tuple(each)) for each in batched([Tokens(ids, is_completion) for ids in completions], per_example)
        ]
    if requirements.data.kind == "labelled":  # its mismatched completion runs without gradients
        return [Example.of_groups(example.groups[:1])]
    return [example]


def _resolve_precision(name: str, devices: DeviceSpec) -> str:
    """Resolves `train.precision`. GPUs that are not present are assumed to support bf16."""
    if devices.are_gpus and not torch.cuda.is_available():
        return "bf16" if name == "auto" else name
    return choose_precision(name, torch.device("cuda" if devices.are_gpus else "cpu")).name
