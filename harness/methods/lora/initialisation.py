"""The initialisations that PEFT computes from the weights or from data: EVA, CorDA, Astra, LoRA-GA and OLoRA.

PEFT's own code runs on a copy of the model, since most of these change the base's weights. Only A and B are kept.
"""

import copy
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.corda import preprocess_corda
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.core.errors import UserError, first_line
from harness.core.method import Calibration
from harness.core.types import Tokens
from harness.methods.lora.settings import DATA_INITS, LoraSettings
from harness.methods.peft_options import make_peft_dataclass
from harness.models.adapters.constants import PeftConfigDict
from harness.models.policy import Policy
from harness.storage.cache import hash_json, is_cached, write_cache_entry
from harness.storage.tensors import save_tensors

log = logging.getLogger(__name__)

CONFIG_CLASSES = {"eva": "EvaConfig", "corda": "CordaConfig", "astra": "AstraConfig", "lora_ga": "LoraGAConfig"}
SHAPE_FIELDS = ("target_modules", "rank_pattern", "alpha_pattern")
"""The fields of the config that EVA changes, since it moves ranks between layers."""
IGNORED_LABEL = -100
EVA_BATCH_SIZE = 8
EVA_MAX_PASSES = 2000
"""PEFT would go on for ever if EVA's singular vectors never settled."""

ModelInputs = dict[str, Tensor]


@dataclass(frozen=True)
class InitialAdapter:
    """The computed start of an adapter."""

    shape: PeftConfigDict
    """The values of `SHAPE_FIELDS`."""
    factors: dict[str, Tensor]
    """The matrices, under `LAYER.A` and `LAYER.B`."""


def make_init_config(settings: LoraSettings, config: peft.LoraConfig) -> peft.LoraConfig:
    """Returns the config with which PEFT computes the initialisation. It holds nothing but the adapted layers."""
    init = str(settings.peft.init_lora_weights)
    fields = {"init_lora_weights": init, "modules_to_save": None, "ensure_weight_tying": False, "use_dora": False}
    own_config = {}
    if init in CONFIG_CLASSES:
        config_class = getattr(peft.tuners.lora.config, CONFIG_CLASSES[init], None)
        if config_class is None:
            raise UserError(f"{settings.init_key} is not in PEFT {peft.__version__}. Run `pip install -U peft`.")
        key = f"{init}_config"
        own_config[key] = make_peft_dataclass(config_class, getattr(settings.peft, key), f"method.peft.{key}")
    return replace(config, **fields, **own_config)


def get_initial_adapter(
    settings: LoraSettings, config: peft.LoraConfig, policy: Policy, calibration: Calibration
) -> InitialAdapter:
    """Returns the start of the adapter. It is cached, for the other ranks, a resumed run and the rest of a sweep."""
    init = settings.peft.init_lora_weights
    if init == "eva" and calibration.resumed_adapter:
        # B starts at zero, so only the ranks matter. Another processor might distribute them in another way.
        return InitialAdapter({field: calibration.resumed_adapter[field] for field in SHAPE_FIELDS}, {})
    examples = calibration.examples(settings.calibration_examples) if init in DATA_INITS else []
    sequences = [sequence for example in examples for sequence in example.groups[0]]
    contents = [(sequence.ids.tolist(), sequence.supervised.tolist()) for sequence in sequences]
    key = hash_json(settings.model_dump(mode="json"), contents, peft.__version__)[:32]
    folder = Path(f"{calibration.cache_stem}-{key}")
    if not is_cached(folder, folder.parents[1]):
        log.info("Computing %s%s.", settings.init_key, f" on {len(examples):,} examples" if examples else "")
        try:
            adapter = _compute(make_init_config(settings, config), _copy_model(policy, calibration), sequences)
        except (ValueError, torch.linalg.LinAlgError) as error:
            raise UserError(f"{settings.init_key} failed on these examples: {first_line(error)[:300]}") from None
        except torch.OutOfMemoryError:
            raise UserError(f"{settings.init_key} needs the whole model on one GPU. Choose another.") from None
        with write_cache_entry(folder) as temp:
            temp.mkdir()
            save_tensors(adapter.factors, temp / "factors.safetensors")
            (temp / "shape.json").write_text(json.dumps(adapter.shape))
    return InitialAdapter(json.loads((folder / "shape.json").read_text()), load_file(folder / "factors.safetensors"))


def _copy_model(policy: Policy, calibration: Calibration) -> PreTrainedModel:
    """Returns a copy on the device. Each weight goes straight there, so that none is copied in CPU memory."""
    lm = policy.unpacked_lm()
    dtype = torch.float32 if calibration.dtype == torch.float16 else calibration.dtype  # no loss scale protects fp16
    copies = {
        id(parameter): nn.Parameter(parameter.detach().to(calibration.device, dtype, copy=True), requires_grad=False)
        for parameter in lm.parameters()
    }
    return copy.deepcopy(lm, copies).to(calibration.device)


def _compute(config: peft.LoraConfig, lm: PreTrainedModel, sequences: Sequence[Tokens]) -> InitialAdapter:
    def run_forward() -> None:
        for sequence in sequences:
            lm(input_ids=_pad([sequence], lm.device)["input_ids"], use_cache=False)

    def run_backward() -> None:
        lm.eval()  # PEFT has just turned dropout on
        for sequence in sequences:
            lm(**_pad([sequence], lm.device), use_cache=False).loss.backward()

    with warnings.catch_warnings(action="ignore"):  # they advise on steps that are taken here
        if config.init_lora_weights == "corda":
            preprocess_corda(lm, config, run_forward)
        elif config.init_lora_weights == "astra":
            from peft.tuners.lora.astra import preprocess_astra  # older releases of PEFT lack it

            preprocess_astra(lm, config, run_forward)
        elif config.init_lora_weights == "lora_ga":
            peft.preprocess_loraga(lm, config, run_backward)
        adapted = peft.get_peft_model(lm, config)
        if config.init_lora_weights == "eva":
            _run_eva(adapted, list(_batch_for_eva(sequences, config, lm.device)))
    layers = {name: layer for name, layer in lm.named_modules() if isinstance(layer, LoraLayer)}
    factors = {}
    for name, layer in layers.items():
        factors[f"{name}.A"] = layer.lora_A["default"].weight.detach().float().cpu().contiguous()
        factors[f"{name}.B"] = layer.lora_B["default"].weight.detach().float().cpu().contiguous()
    final = adapted.active_peft_config
    return InitialAdapter(
        dict(zip(SHAPE_FIELDS, (list(layers), final.rank_pattern, final.alpha_pattern), strict=True)), factors
    )


def _run_eva(adapted: peft.PeftModel, batches: list[ModelInputs]) -> None:
    passes = iter(range(EVA_MAX_PASSES))

    def forward(model: peft.PeftModel, inputs: ModelInputs) -> None:
        if next(passes, None) is None:
            raise ValueError("its singular vectors do not settle. Lower method.peft.eva_config.tau.")
        model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"], use_cache=False)

    peft.initialize_lora_eva_weights(
        adapted, batches, forward_fn=forward, gather_distributed_inputs=False, show_progress_bar=False
    )


def _batch_for_eva(sequences: Sequence[Tokens], config: peft.LoraConfig, device: torch.device) -> Iterator[ModelInputs]:
    """Yields batches with at least as many tokens as EVA wants singular vectors, since it would skip any other."""
    needed = round(max([config.r, *config.rank_pattern.values()]) * config.eva_config.rho)
    batch: list[Tokens] = []
    has_yielded = False
    for index, sequence in enumerate(sequences, start=1):
        batch.append(sequence)
        is_full = len(batch) >= EVA_BATCH_SIZE or index == len(sequences)
        if is_full and sum(int(_get_loss_mask(each).sum()) for each in batch) >= needed:
            yield _pad(batch, device)
            has_yielded = True
            batch = []
    if not has_yielded:
        raise ValueError(f"it needs {needed} supervised tokens. Raise method.calibration_examples.")


def _get_loss_mask(sequence: Tokens) -> np.ndarray:
    """A prompt that is still to be completed has no supervised token, so all of its own count."""
    return sequence.supervised if sequence.supervised.any() else np.ones_like(sequence.supervised)


def _pad(sequences: Sequence[Tokens], device: torch.device) -> ModelInputs:
    def stack(rows: list[np.ndarray], padding: int) -> Tensor:
        tensors = [torch.from_numpy(row.astype(np.int64)) for row in rows]
        return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=padding).to(device)

    labels = [np.where(_get_loss_mask(sequence), sequence.ids, IGNORED_LABEL) for sequence in sequences]
    return {
        "input_ids": stack([sequence.ids for sequence in sequences], 0),
        "attention_mask": stack([np.ones_like(sequence.ids) for sequence in sequences], 0),
        "labels": stack(labels, IGNORED_LABEL),
    }
