"""The DeepSpeed ZeRO engines. They flatten the fp32 master weights and optimizer state, and give each rank a slice."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any, cast

import torch
from pydantic import JsonValue
from torch import Tensor, nn

from harness.core.types import Outputs, Wants
from harness.engines.base import Engine, UpdateHook
from harness.engines.fp32_copies import Fp32Copies, count_fp32_copy_bytes
from harness.engines.memory import EngineMemory
from harness.engines.precision import FP32_BYTES, Precision
from harness.models.packing.collate import Batch
from harness.models.packing.decoding import DecodingBatch
from harness.models.policy import Policy

MAX_BUCKET_SIZE = 200_000_000
MIN_PREFETCH_SIZE = 2**20  # below this many parameters, gathering costs more than the memory that it saves


class ZeroMemory(EngineMemory):
    """The memory of `ZeroEngine` and `Zero3Engine`."""

    @property
    def fuses_adamw(self) -> bool:
        """The optimizer is built while the parameters are still on the CPU."""
        return False

    def count_fp32_copies(self) -> int:
        return count_fp32_copy_bytes(self.policy, self.precision.compute)

    def count_master_weights(self) -> int:
        return FP32_BYTES * _count_trainable(self.policy)

    def count_buffers(self, weight_bytes: Mapping[Tensor, int], gradient_bytes: int) -> int:
        gathered = self._count_gathered_layers(weight_bytes) if self.settings.shards_weights else 0
        return FP32_BYTES * _choose_bucket_size(self.policy) + gathered


class ZeroEngine(Engine):
    """Runs the policy under ZeRO stage 1 or 2."""

    memory_class = ZeroMemory

    module: Any
    """DeepSpeed's engine, which has no type annotations."""

    def _initialize(self) -> None:
        policy = self.policy
        self.ranks.ensure_process_group()
        self._deepspeed = _import_deepspeed(self.ranks.device, self.ranks.local_rank)
        # DeepSpeed makes its master weights from the half-precision ones, so we keep the unrounded values for later.
        unrounded = {name: parameter.data for name, parameter in policy.trainable_parameters()}
        self._fp32_copies = Fp32Copies(policy, self.precision.compute, self.ranks.device)
        self._create_optimizer()  # while the parameters still have their shapes
        self._distribute(policy)
        config = self._build_config()
        self.module, *_ = self._deepspeed.initialize(model=policy, optimizer=self.optimizer, config=config)
        if self.precision.compute != torch.float32:
            self.scatter_weights(unrounded)
        self.restore(self._scaler.state_dict())

    def _distribute(self, policy: Policy) -> nn.Module:
        self._place(policy)
        return policy

    @staticmethod
    def _choose_dtype(precision: Precision, policy: Policy, name: str, parameter: Tensor) -> torch.dtype:
        return precision.compute if parameter.is_floating_point() else parameter.dtype

    def _build_config(self) -> dict[str, JsonValue]:
        return {
            "train_micro_batch_size_per_gpu": 1,  # unused, but required
            "managed_gradient_accumulation": False,  # a step ends when we call `step`
            "gradient_clipping": self.max_grad_norm or 0.0,  # DeepSpeed's default is 1.0
            "zero_optimization": self._build_zero_config(),
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,  # which would need a compiler on the node
            "bf16": {"enabled": self.precision.compute == torch.bfloat16},
            "fp16": {
                "enabled": self.precision.compute == torch.float16,
                "hysteresis": 1,
                "loss_scale_window": 2000,  # as in torch's scaler; DeepSpeed's default is 1000
            },
            # DeepSpeed can keep a model's fp32 weights only in stage 3 without offload, so Fp32Copies does it in all.
            "data_types": {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
        }

    def _build_zero_config(self) -> dict[str, JsonValue]:
        config: dict[str, JsonValue] = {
            "stage": self.settings.zero_stage,
            "reduce_bucket_size": _choose_bucket_size(self.policy),
        }
        if self.settings.offloads:
            on_cpu: JsonValue = {"device": "cpu", "pin_memory": self.ranks.device.type == "cuda"}
            config["offload_optimizer"] = on_cpu
            if self.shards_weights:
                config["offload_param"] = on_cpu
        return config

    def forward(self, batch: Batch | DecodingBatch, wants: Wants = Wants()) -> Outputs:
        with self._fp32_copies.in_use():
            outputs: Outputs = self.module(batch, wants, self.sharding)
        return outputs

    def backward(self, loss: Tensor) -> None:
        with self._fp32_copies.in_use():
            self.module.backward(self._undo_averaging(loss))

    def step(self, before_update: UpdateHook = None, after_update: UpdateHook = None) -> float | None:
        """`after_update` is not called: DeepSpeed has freed the gradients by then, and offers no `WHOLE_GRADIENTS`."""
        with self._calling_before_update(before_update):
            self.module.step()
        self._fp32_copies.update(self.gather_weights(self._fp32_copies.trainable_names()))
        if getattr(self.module.optimizer, "overflow", False):
            if self.precision.compute != torch.float16:
                return math.nan
            self._set_steps_since_overflow(0)
            return None
        norm = float(self.module.get_global_grad_norm())
        return math.nan if norm < 0 else norm  # DeepSpeed reports a norm that is not finite as -1

    @contextmanager
    def _calling_before_update(self, before_update: Callable[[], None] | None) -> Iterator[None]:
        """DeepSpeed's `step` finishes the reduction and then steps its optimizer, and has no hook between the two."""
        if before_update is None:
            yield
            return
        zero_optimizer = self.module.optimizer
        original_step = zero_optimizer.step

        def step() -> None:
            before_update()
            original_step()

        zero_optimizer.step = step
        try:
            yield
        finally:
            zero_optimizer.step = original_step

    def gather_gradients(self) -> Iterator[tuple[str, Tensor]]:
        loss_scale = self.module.optimizer.loss_scaler.cur_scale if self.precision.compute == torch.float16 else 1.0
        for name, parameter in self.policy.trainable_parameters():
            yield name, self._gather_gradient(parameter) / loss_scale

    def _gather_gradient(self, parameter: Tensor) -> Tensor:
        # `safe_get_full_grad` would return `parameter.grad` where there is one, which is not the reduced gradient.
        gradient: Tensor = parameter.get_full_hp_grad()  # type: ignore[attr-defined]
        return gradient

    def gather_weights(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            parameter = self.policy.get_parameter(name)
            if parameter.requires_grad:
                yield name, self._deepspeed.utils.safe_get_full_fp32_param(parameter)
            else:
                with self._deepspeed.zero.GatheredParameters(parameter):
                    full = parameter.detach().clone()
                yield name, self._fp32_copies.get_unrounded(name, full)

    @torch.no_grad()
    def scatter_weights(self, state: Mapping[str, Tensor]) -> None:
        for name, parameter in self.policy.trainable_parameters():
            full = state[name].to(self.ranks.device)
            self._set_slice(parameter, full, None)
            with self._deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.copy_(full)
        self._fp32_copies.restore(state)

    def gather_optimizer(self) -> Iterator[tuple[str, object]]:
        self._link_optimizer_state()
        slots: dict[str, Tensor] = next(iter(self.optimizer.state.values()), {})
        for name, parameter in self.policy.trainable_parameters():
            for slot, value in slots.items():
                if slot == "step":
                    yield f"{name}/{slot}", value.clone()
                else:
                    yield f"{name}/{slot}", self._deepspeed.utils.safe_get_full_optimizer_state(parameter, slot)

    def scatter_optimizer(self, state: Mapping[str, object]) -> None:
        """torch creates an optimizer's slots at its first step, so this creates them before it fills them."""
        tensors = cast(Mapping[str, Tensor], state)  # the optimizers that run under ZeRO store nothing else
        example_keys = {key.rpartition("/")[2]: key for key in tensors}
        if not example_keys:
            return
        for flat in self._get_flat_weights():
            self.optimizer.state[flat] = {
                slot: tensors[key].clone() if slot == "step" else torch.zeros_like(flat)
                for slot, key in example_keys.items()
            }
        self._link_optimizer_state()
        for key in tensors:
            name, _, slot = key.rpartition("/")
            if slot != "step" and self.policy.get_parameter(name).requires_grad:  # format 1 trained unused encoders
                self._set_slice(self.policy.get_parameter(name), tensors[key], slot)

    def _get_flat_weights(self) -> list[Tensor]:
        """Returns this rank's slices of the master weights, which are what the optimizer updates."""
        return [flat for group in self.optimizer.param_groups for flat in group["params"]]

    def _link_optimizer_state(self) -> None:
        """Maps each parameter to its slots. DeepSpeed does so only once, when only the first group has any."""
        self.module.optimizer._hp_optimizer_states_linked = False
        self.module.optimizer._lazy_init_hp_params_optimizer_state()

    def _set_slice(self, parameter: Tensor, full: Tensor, slot: str | None) -> None:
        """Sets this rank's slice of one of a parameter's optimizer slots, or of its master weight if `slot` is None."""
        parameter.set_full_hp_param(full, slot)  # type: ignore[attr-defined]

    def state(self) -> Iterable[tuple[str, float]]:
        """Returns the loss scaler's state in the form of torch's scaler, so that any engine can resume from it."""
        state = dict(super().state())
        if state:
            scaler = self.module.optimizer.loss_scaler
            state["scale"] = scaler.cur_scale
            # torch starts to count again each time that it doubles the scale.
            state["_growth_tracker"] = (scaler.cur_iter - 1) % scaler.scale_window
        return state.items()

    def restore(self, state: Mapping[str, float]) -> None:
        if state:
            self.module.optimizer.loss_scaler.cur_scale = state["scale"]
            self._set_steps_since_overflow(int(state["_growth_tracker"]))

    def _set_steps_since_overflow(self, count: int) -> None:
        scaler = self.module.optimizer.loss_scaler
        scaler.cur_iter = count + 1  # one ahead, or DeepSpeed would double the scale a step later than torch
        scaler.last_overflow_iter = -1


class Zero3Engine(ZeroEngine):
    """Runs the policy under ZeRO stage 3, which also shards the weights and gathers a module's when it is called."""

    def _build_zero_config(self) -> dict[str, JsonValue]:
        """By default, a billion parameters may stay gathered. Two layers are enough for prefetching."""
        layer_sizes = [_count_elements(block.parameters()) for block in self.policy.blocks()]
        largest_layer = max(layer_sizes, default=_count_elements(self.policy.parameters()))
        prefetch_size = max(largest_layer, MIN_PREFETCH_SIZE)
        config = super()._build_zero_config()
        config["stage3_prefetch_bucket_size"] = prefetch_size
        config["stage3_max_reuse_distance"] = prefetch_size
        config["stage3_max_live_parameters"] = 2 * prefetch_size
        return config

    def _distribute(self, policy: Policy) -> nn.Module:
        config = self._build_config()
        for block in (*policy.blocks(), policy):  # one at a time, so that only one is ever unsharded
            self._place(block)
            self._deepspeed.zero.Init(module=block, config_dict_or_path=config, dtype=self.precision.compute)
        if policy.input_embedder.newline is not None:  # it is read outside the module that owns it
            self._deepspeed.zero.register_external_parameter(policy, policy.input_embedder.newline)
        return policy

    def _gather_gradient(self, parameter: Tensor) -> Tensor:
        gradient: Tensor = self.module.optimizer.get_fp32_grad_for_param(parameter)
        return gradient

    def _get_flat_weights(self) -> list[Tensor]:
        return list(self.module.optimizer.fp32_partitioned_groups_flat)

    def _link_optimizer_state(self) -> None:
        """Does nothing, because stage 3 looks the slots up each time."""

    def _set_slice(self, parameter: Tensor, full: Tensor, slot: str | None) -> None:
        # DeepSpeed's setter for full tensors fails if the size is not a multiple of the world size.
        world_size = self.ranks.world_size
        padded = nn.functional.pad(full.flatten(), (0, -full.numel() % world_size))
        self.module.optimizer.set_local_hp_param(padded.chunk(world_size)[self.ranks.rank], parameter, slot)


def _choose_bucket_size(policy: Policy) -> int:
    """Returns the elements in a bucket for reducing gradients. The default takes gigabytes, even for an adapter."""
    return min(2 * _count_trainable(policy), MAX_BUCKET_SIZE)


def _count_trainable(policy: Policy) -> int:
    return _count_elements(parameter for _, parameter in policy.trainable_parameters())


def _count_elements(parameters: Iterable[nn.Parameter]) -> int:
    """Returns the full size of the parameters, whether or not stage 3 has sharded them yet."""
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters)


def _import_deepspeed(device: torch.device, local_rank: int) -> ModuleType:
    """Sets the environment variables that DeepSpeed reads on import, and then imports and initializes it."""
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index if device.type == "cuda" else local_rank)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or on a CPU it compiles for minutes
    if device.type == "cpu":  # fp16 is slow on a CPU without the instructions, as on the other engines, but correct
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(dist_init_required=False)
    return cast(ModuleType, deepspeed)
