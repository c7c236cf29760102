"""The base class of the engines, written for plain PyTorch. Each engine overrides only what differs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.core.method import Phase
from harness.core.settings.capabilities import WHOLE_LAYERS
from harness.core.types import Outputs, Stateful, Wants
from harness.distributed.context import DistContext
from harness.engines.autocast import exempt_from_autocast
from harness.engines.memory import EngineMemory
from harness.engines.param_owners import ParamOwners
from harness.engines.precision import Precision
from harness.engines.settings import EngineSettings
from harness.models.io.fp32_weights import get_fp32_parameters
from harness.models.packing.collate import Batch
from harness.models.packing.decoding import DecodingBatch
from harness.models.policy import Policy, Sharding
from harness.optim.composite import SUBSPACE_PREFIX
from harness.optim.imported.optimizer import ImportedOptimizer
from harness.optim.lr_scheduler import TrainableParameters
from harness.optim.nested_state import StateCodec

OptimizerFactory = Callable[[TrainableParameters], Optimizer]
UpdateHook = Callable[[], None] | None
TRAINING_WEIGHT = "training_weight"
"""The slot for the weight that a schedule-free optimizer trains on. The checkpoint's own weights are its average."""
SHARED_STATE = "@optimizer"
"""Takes the place of a parameter's name, for the optimizer state that belongs to none."""


class Engine(Stateful):
    """Places one model on the devices, and runs its forward passes, backward passes and optimizer steps.

    Its methods are collective: every rank makes the same calls, in the same order. Tensors go in and out unsharded,
    under the policy's own parameter names, however the engine stores them. Its checkpoint state is the loss scaler's.
    """

    memory_class: ClassVar[type[EngineMemory]] = EngineMemory

    can_record_passes: ClassVar[bool] = False
    """Whether a forward pass without gradients only launches kernels, so that a CUDA graph can replay it."""

    policy: Policy
    optimizer: Optimizer

    def __init__(self, settings: EngineSettings, ranks: DistContext, precision: Precision) -> None:
        self.settings = settings
        self.ranks = ranks
        self.precision = precision
        self.sharding = Sharding(WHOLE_LAYERS in settings.offers(), self._max_over_ranks, ranks.mesh.cp)
        self._scaler = torch.amp.GradScaler(ranks.device.type, enabled=precision.compute == torch.float16)

    @classmethod
    def describe_memory(
        cls, settings: EngineSettings, meta_policy: Policy, precision: Precision, world_size: int
    ) -> EngineMemory:
        """Returns how this engine would hold the policy on `world_size` devices. It needs no weights and no device."""
        dtypes: dict[Tensor, torch.dtype] = {
            parameter: cls._choose_dtype(precision, meta_policy, name, parameter)
            for name, parameter in meta_policy.named_parameters()
        }
        return cls.memory_class(settings, meta_policy, precision, world_size, dtypes)

    @property
    def shards_weights(self) -> bool:
        return self.settings.shards_weights

    @property
    def shard_size(self) -> int:
        return self.settings.get_shard_size(self.ranks.world_size)

    @property
    def can_repeat_passes(self) -> bool:
        """Whether a forward or backward pass that ran out of memory leaves nothing behind but gradients."""
        return False

    def _max_over_ranks(self, count: int) -> int:
        """With sharded weights, every rank must call each layer equally often. Otherwise a rank keeps its own count."""
        return max(self.ranks.gather(count)) if self.shards_weights else count

    def prepare(
        self,
        policy: Policy,
        build_optimizer: OptimizerFactory | None,
        max_grad_norm: float | None,
        max_grad_value: float | None = None,
    ) -> None:
        """Moves the policy from CPU memory to the devices. Without an optimizer, it only ever runs forward."""
        self.policy = policy
        self.max_grad_norm = max_grad_norm
        self.max_grad_value = max_grad_value
        self._optimizer_factory = build_optimizer
        self._previous_owners: Mapping[Tensor, int] = {}
        self._unplaced_names = {parameter: name for name, parameter in policy.named_parameters()}
        exempt_from_autocast(policy.lm, self.precision, self.ranks.device)
        self._initialize()

    def _initialize(self) -> None:
        self.module = self._distribute(self.policy)
        self._create_optimizer()

    def _create_optimizer(self) -> None:
        if self._optimizer_factory:
            self.optimizer = self._optimizer_factory(self.policy.trainable_with_roles())
            self._owners = ParamOwners(self.optimizer, self.ranks, self, self._previous_owners)

    def enter_phase(self, phase: Phase | None) -> None:
        """Trains the parameters of this phase from now on, with a new optimizer."""
        if phase == self.policy.phase:
            return
        self.policy.enter_phase(phase)
        kept_state = {}
        self._previous_owners = {}
        if phase and phase.keeps_optimizer_state:
            kept_state = {tensor: slots for tensor, slots in self.optimizer.state.items() if tensor.requires_grad}
            self._previous_owners = self._owners.owner_ranks
        self.optimizer.state.clear()  # before the fp32 master weights of the next phase take memory
        self._recast()
        self._create_optimizer()
        self.optimizer.state.update(kept_state)

    def _recast(self) -> None:
        """Gives each parameter its dtype after the trainable set has changed, and has the new gradients reduced."""
        raise NotImplementedError

    def _distribute(self, policy: Policy) -> nn.Module:
        """Places the policy on the devices, and returns the module to call."""
        raise NotImplementedError

    def _place(self, module: nn.Module) -> None:
        """Casts and moves the module's tensors that are not placed yet. It copies them, so none stays memory-mapped."""
        device = self.ranks.device
        for parameter in module.parameters():
            name = self._unplaced_names.pop(parameter, None)
            if name is not None:
                dtype = self._choose_dtype(self.precision, self.policy, name, parameter)
                parameter.data = parameter.data.to(device, dtype, copy=True)
        for submodule in module.modules():
            for name, buffer in submodule.named_buffers(recurse=False):
                setattr(submodule, name, buffer.to(device))

    @staticmethod
    def _choose_dtype(precision: Precision, policy: Policy, name: str, parameter: Tensor) -> torch.dtype:
        """Returns the dtype in which the engine stores a parameter."""
        return precision.get_parameter_dtype(policy.lm, name, parameter)

    def forward(self, batch: Batch | DecodingBatch, wants: Wants = Wants()) -> Outputs:
        with self.precision.autocast(self.ranks.device):
            outputs: Outputs = self.module(batch, wants, self.sharding)
        return outputs

    def generating(self, needed_bytes: int) -> AbstractContextManager[object]:
        """Returns a context for the many forward passes that sample completions, in up to that much memory."""
        return nullcontext()

    def accumulating(self, is_last: bool) -> AbstractContextManager[object]:
        """Returns a context for the forward and backward pass of one micro-batch. `is_last` marks a step's last."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Accumulates gradients. They are summed over micro-batches and over ranks."""
        self._scaler.scale(self._undo_averaging(loss)).backward()

    def _undo_averaging(self, loss: Tensor) -> Tensor:
        """DDP, FSDP and DeepSpeed average gradients over all processes, and we want their sum."""
        return loss.float() * self.ranks.world_size

    def step(self, before_update: UpdateHook = None, after_update: UpdateHook = None) -> float | None:
        """Clips the gradients, updates the weights, and returns the gradient norm before clipping.

        It returns None if an fp16 overflow skipped the update. `before_update` is called once the gradients have been
        reduced and before they are clipped, and may call `gather_gradients`. `after_update` is called before the
        gradients are freed.
        """
        self._scaler.unscale_(self.optimizer)
        if before_update:
            before_update()
        norm = self._clip_gradients([parameter for parameter in self.policy.parameters() if parameter.grad is not None])
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if after_update and math.isfinite(norm):
            after_update()
        self.optimizer.zero_grad()
        return None if self._scaler.is_enabled() and not math.isfinite(norm) else norm

    def _clip_gradients(self, parameters: list[nn.Parameter]) -> float:
        """Returns the gradient norm before clipping."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = self.unshard(nn.utils.get_total_norm(gradients))
        if self.max_grad_norm is not None:
            nn.utils.clip_grads_with_norm_(parameters, self.max_grad_norm, norm)
        if self.max_grad_value is not None:
            for gradient in gradients:
                gradient.clamp_(-self.max_grad_value, self.max_grad_value)
        return float(norm)

    def gather_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each unsharded gradient, without the loss scale. It is valid only inside `step`'s `before_update`."""
        for name, parameter in self.policy.trainable_parameters():
            if parameter.grad is not None:
                yield name, self.unshard(parameter.grad)

    def gather_weights(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the unsharded weights one at a time, so that no rank has to hold them all."""
        for name in names:
            yield name, self.unshard(self.policy.get_parameter(name).detach())

    @torch.no_grad()
    def scatter_weights(self, state: Mapping[str, Tensor]) -> None:
        """Loads unsharded values into every parameter that trains in any phase."""
        for name in self.policy.ever_trainable_names():
            parameter = self.policy.get_parameter(name)
            parameter.copy_(self.shard_like(parameter, state[name]))

    @contextmanager
    def evaluation_weights(self) -> Iterator[bool]:
        """Has the policy hold the weights to evaluate and to save, and yields whether that took a switch.

        A schedule-free optimizer trains on other weights.
        """
        if not (imported := self._get_imported_optimizer()) or not imported.averages_weights:
            yield False
            return
        try:
            with imported.averaged_weights():
                self._on_weights_changed()
                yield True
        finally:
            self._on_weights_changed()

    def finish_training(self) -> None:
        """Leaves the weights to evaluate and to save in the policy. No step may follow."""
        if imported := self._get_imported_optimizer():
            imported.finish()
            self._on_weights_changed()

    def _get_imported_optimizer(self) -> ImportedOptimizer | None:
        return self.optimizer if isinstance(self.optimizer, ImportedOptimizer) else None

    def _on_weights_changed(self) -> None:
        """Lets an engine refresh the copies that it keeps of trainable weights."""

    def gather_optimizer(self) -> Iterator[tuple[str, object]]:
        """Yields the unsharded optimizer state. A key is `PARAMETER/SLOT`, where a slot is such as `exp_avg`."""
        imported = self._get_imported_optimizer()
        codec = imported.codec if imported else StateCodec()
        for name, parameter in self.policy.trainable_parameters():
            slots = codec.flatten(self.optimizer.state.get(parameter, {}))
            if imported and imported.averages_weights:
                slots[TRAINING_WEIGHT] = parameter.detach().clone()
            slots = self._gather_slots(slots)
            if parameter in self._owners.owner_ranks:
                on_cpu = {slot: _copy_to(value, torch.device("cpu")) for slot, value in slots.items()}
                slots = self.ranks.broadcast(self._owners.owner_ranks[parameter], on_cpu)
            for slot, value in slots.items():
                yield f"{name}/{slot}", value
        if imported:
            for slot, value in self._gather_slots(codec.flatten(imported.get_shared_state())).items():
                yield f"{SHARED_STATE}/{slot}", value

    def _gather_slots(self, slots: Mapping[str, object]) -> dict[str, object]:
        return {slot: self.unshard(value) if isinstance(value, Tensor) else value for slot, value in slots.items()}

    @torch.no_grad()
    def scatter_optimizer(self, state: Mapping[str, object]) -> None:
        """Loads what `gather_optimizer` gave. `load_state_dict` would cast every slot to its parameter's dtype."""
        imported = self._get_imported_optimizer()
        codec = imported.codec if imported else StateCodec()
        keys_to_recast = self._find_slots_to_recast(set(state))
        slots_by_name: dict[str, list[str]] = {}
        for key in state:
            name, _, slot = key.rpartition("/")
            slots_by_name.setdefault(name, []).append(slot)
        if imported and SHARED_STATE in slots_by_name:
            shared = {slot: state[f"{SHARED_STATE}/{slot}"] for slot in slots_by_name.pop(SHARED_STATE)}
            placed = {slot: _copy_to(value, self.ranks.device) for slot, value in shared.items()}
            imported.restore_shared_state(codec.unflatten(placed))
        for name, slots in slots_by_name.items():
            parameter = self.policy.get_parameter(name)
            if self._owners.owner_ranks.get(parameter, self.ranks.rank) != self.ranks.rank:
                continue
            placed = {}
            for slot in slots:
                key = f"{name}/{slot}"
                value = _cast_slot(state[key], parameter.dtype) if key in keys_to_recast else state[key]
                placed[slot] = self._place_slot(parameter, slot, value)
            if isinstance(training_weight := placed.pop(TRAINING_WEIGHT, None), Tensor):
                parameter.copy_(training_weight)
            self.optimizer.state[parameter].update(codec.unflatten(placed))
        if imported:
            self._on_weights_changed()

    def _find_slots_to_recast(self, keys: set[str]) -> set[str]:
        """Returns the slots that must have their parameter's dtype, and that a checkpoint may hold in another.

        In pure_bf16, the engines hold the weights that stay in fp32 in different dtypes.
        """
        in_fp32 = get_fp32_parameters(self.policy.lm, self.precision.master)
        recast = set()
        for key in keys:
            name, _, slot = key.rpartition("/")
            # Adafactor and the 8-bit optimizers have neither slot, and choose their own dtypes.
            is_from_torch = f"{name}/exp_avg" in keys or f"{name}/momentum_buffer" in keys
            if name in in_fp32 and (is_from_torch or slot.startswith(SUBSPACE_PREFIX)):
                recast.add(key)
        return recast

    def _place_slot(self, parameter: nn.Parameter, slot: str, value: object) -> object:
        """Returns a slot's value on the device, and in the layout, that the optimizer expects."""
        if not isinstance(value, Tensor):
            return value
        if slot == "step":  # torch counts steps on the CPU, except in a fused optimizer
            return value.to(parameter.device if self.optimizer.defaults.get("fused") else "cpu", copy=True)
        if parameter in self._owners.owner_ranks or value.shape != parameter.shape:
            return value.to(parameter.device, copy=True)
        return self.shard_like(parameter, value)

    def unshard(self, tensor: Tensor) -> Tensor:
        """Returns the full tensor, given this rank's shard of it."""
        return tensor

    def shard_like(self, parameter: Tensor, full: Tensor) -> Tensor:
        """Returns a copy of this rank's shard of a full tensor, placed and sharded as the parameter is."""
        return full.to(parameter.device, copy=True)

    def state(self) -> Iterable[tuple[str, float]]:
        return self._scaler.state_dict().items()

    def restore(self, state: Mapping[str, float]) -> None:
        self._scaler.load_state_dict(dict(state))


def _copy_to(value: object, device: torch.device) -> object:
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def _cast_slot(value: object, dtype: torch.dtype) -> object:
    """Casts a slot that holds real numbers, and leaves counters and masks as they are."""
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() and value.ndim else value
