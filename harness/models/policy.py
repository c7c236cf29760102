"""The root module. Everything that has weights is called through its `forward`, so that an engine sees every call."""

import functools
import inspect
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from harness.core.method import Phase
from harness.core.settings.field_types import ParameterRole
from harness.core.types import Example, Outputs, Tokens, Wants
from harness.models.adapters.untrained_tokens import TemplateTokens
from harness.models.input_embedder import InputEmbedder, MaxOverRanks
from harness.models.introspection import (
    get_base_model,
    get_batch_norms,
    get_blocks,
    get_input_embeddings,
    get_lm_heads,
    get_transformers,
)
from harness.models.io.save_info import SaveInfo
from harness.models.io.sources import ModelSource
from harness.models.lm_head import compute_token_outputs, is_plain_and_frozen, run_chunked_head, run_frozen_head
from harness.models.moe import compute_balancing_losses
from harness.models.packing.attention import PACKED_ATTENTION
from harness.models.packing.collate import (
    Batch,
    Collator,
    DecodingBatch,
    PackedBatch,
    PackedCollator,
    PaddedBatch,
    PaddedCollator,
)
from harness.models.value_head import ValueHead
from harness.models.vlm.image_embedder import ImageEmbedder
from harness.models.vlm.image_processing import ImageTiler
from harness.models.vlm.vision_encoders import get_component, get_vision_layers, is_vlm
from harness.storage.images import PROBE_IMAGE_ID

DROPOUT_SETTING = re.compile(r".*(dropout|pdrop|layerdrop|jitter_noise).*")
CACHE_ARGUMENTS = ("past_key_values", "cache")  # the KV cache's name in older and newer transformers
PROBE_TEXT = "The river rose in the night, and by morning the low field had become a lake with a fence in it."


class Sharding(NamedTuple):
    """What a forward pass must know about the engine that runs it. The engine passes it to each call."""

    has_unsharded_layers: bool = True
    """False under an engine that gathers a weight only while its own module runs."""
    max_over_ranks: MaxOverRanks = int


UNSHARDED = Sharding()


class LmOutputs(NamedTuple):
    """The results of the language model for one micro-batch."""

    hidden: Tensor | None
    """The last hidden states at the positions that predict the supervised tokens."""
    per_token: dict[str, Tensor]
    raw: ModelOutput


class Policy(nn.Module):
    """A transformers model (`lm`), the input embedder in front of it, and any scalar heads on top of it.

    It can run as soon as it is constructed. A method may then change `lm`, and a stage may need `add_head`.
    """

    peft_task = "CAUSAL_LM"

    def __init__(
        self,
        lm: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        source: ModelSource,
        *,
        tiler: ImageTiler | None = None,
        is_reward_model: bool = False,
        new_token_ids: Sequence[int] = (),
        template_tokens: TemplateTokens | None = None,
    ) -> None:
        """A VLM needs a `tiler`. In a reward model, the value head takes the place of the language-model head."""
        super().__init__()
        self.lm = lm
        self.input_embedder = ImageEmbedder(lm, tiler) if tiler else InputEmbedder()
        self.value_head: ValueHead | None = None
        self.adapter: PeftModel = None
        """PEFT's wrapper around `lm` while an adapter is attached, and otherwise None."""
        self.tokenizer = tokenizer
        self.source = source
        self.is_reward_model = is_reward_model
        self.new_token_ids = list(new_token_ids)
        self.template_tokens = template_tokens or TemplateTokens()
        self.save_info = SaveInfo()
        self.phase: Phase | None = None
        self.inactive_params: frozenset[str] = frozenset()
        """The parameters that are frozen in the current phase, and train in another."""
        self._active_head = "value"
        self._own_attention = self.config._attn_implementation

    def __setattr__(self, name: str, value: object) -> None:
        if name == "adapter":  # as a child module, the wrapper would give every parameter a second name
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)  # type: ignore[arg-type]

    def with_lm(self, lm: PreTrainedModel) -> "Policy":
        """Returns a new policy like this one around another instance of its model, with no adapter or scalar head."""
        return self._rebuild(lm, self.template_tokens)

    def with_template_tokens(self, tokens: TemplateTokens) -> "Policy":
        """Returns a new policy around the same model, once tokenizing has shown which added tokens occur."""
        return self._rebuild(self.lm, tokens)

    def _rebuild(self, lm: PreTrainedModel, template_tokens: TemplateTokens) -> "Policy":
        return Policy(
            lm,
            self.tokenizer,
            self.source,
            tiler=self.tiler if is_vlm(lm) else None,
            is_reward_model=self.is_reward_model,
            new_token_ids=self.new_token_ids,
            template_tokens=template_tokens,
        )

    def attach_vision(self, vlm: PreTrainedModel, tiler: ImageTiler) -> None:
        """Replaces the language model by a VLM that contains it."""
        self.lm = vlm
        self.input_embedder = ImageEmbedder(vlm, tiler)

    def add_head(self, head: ValueHead, name: str = "value") -> None:
        """Attaches a scalar head as `<name>_head`."""
        setattr(self, f"{name}_head", head)

    @contextmanager
    def use_head(self, name: str) -> Iterator[None]:
        """Has the head of that name compute `values`, if there is one."""
        previous = self._active_head
        if hasattr(self, f"{name}_head"):
            self._active_head = name
        try:
            yield
        finally:
            self._active_head = previous

    # The model's structure

    @property
    def config(self) -> PreTrainedConfig:
        """The config of the language model."""
        return self.lm.config.get_text_config()

    @property
    def tiler(self) -> ImageTiler | None:
        return self.input_embedder.tiler

    @property
    def is_vlm(self) -> bool:
        return self.tiler is not None

    @property
    def max_positions(self) -> int:
        """The context length that the model was trained for, or 0 if its config does not say."""
        return max(0, getattr(self.config, "max_position_embeddings", None) or getattr(self.config, "max_seq_len", 0))

    def hard_length_limit(self) -> float:
        """Returns the longest sequence that can run at all. Rotary embeddings run past `max_positions`, if badly."""
        if getattr(self.config, "rope_parameters", None):
            return math.inf
        return self.max_positions or math.inf

    @property
    def cache_argument(self) -> str:
        """The name of the argument for the KV cache. It is empty for a model that takes none."""
        accepted = inspect.signature(self.lm.forward).parameters
        return next((name for name in CACHE_ARGUMENTS if name in accepted), "")

    def can_decode(self) -> bool:
        return bool(self.cache_argument)

    def blocks(self) -> list[nn.Module]:
        """Returns the transformer layers, a vision encoder's first. Sharded engines gather one at a time."""
        vision_layers = get_vision_layers(self.lm) if self.is_vlm else []
        return [*vision_layers, *self.decoder_blocks()]

    def decoder_blocks(self) -> list[nn.Module]:
        models = [self.lm.get_decoder()] if self.is_vlm else get_transformers(self.lm)
        return [block for model in models for block in get_blocks(model)]

    def get_component(self, name: str) -> str | None:
        """Returns `language_model`, `tower` or `connector` for a parameter's name, or None for a scalar head's."""
        return get_component(self.lm, name.removeprefix("lm.")) if name.startswith("lm.") else None

    # What trains

    def trainable_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return [(name, parameter) for name, parameter in self.named_parameters() if parameter.requires_grad]

    def trainable_with_roles(self) -> list[tuple[str, nn.Parameter, ParameterRole]]:
        """Returns the trainable parameters, each with the role by which an optimizer may treat it."""
        roles: dict[nn.Parameter, ParameterRole] = {}
        for head in filter(None, (*get_lm_heads(self.lm), self.value_head)):
            roles |= dict.fromkeys(head.parameters(), "head")
        tables = (module for module in self.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
        for module in (*get_input_embeddings(self.lm), *tables):
            roles |= dict.fromkeys(module.parameters(), "embedding")
        return [
            (name, parameter, roles.get(parameter, "matrix" if parameter.ndim == 2 else "other"))
            for name, parameter in self.trainable_parameters()
        ]

    def ever_trainable_names(self) -> list[str]:
        """Returns the names of the parameters that train now or in another phase."""
        return [
            name for name, tensor in self.named_parameters() if tensor.requires_grad or name in self.inactive_params
        ]

    def checkpoint_param_names(self) -> list[str]:
        """Returns the names of the parameters that a checkpoint holds."""
        return list(dict.fromkeys([*self.ever_trainable_names(), *self.save_info.added_frozen]))

    def finalize_trainable(self) -> None:
        """Lets a subclass correct what trains, after the method has chosen."""

    def enter_phase(self, phase: Phase | None) -> None:
        """Freezes the parameters that the phase names, and unfreezes those that an earlier phase froze."""
        self.phase = phase
        if phase:
            names = self.ever_trainable_names()
            self.inactive_params = phase.frozen_names.intersection(names)
            for name in names:
                self.get_parameter(name).requires_grad_(name not in self.inactive_params)

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. A frozen BatchNorm stays in evaluation mode, so that its running statistics do not change."""
        super().train(mode)
        if mode:
            for norm in self._batch_norms:
                if norm.affine and not norm.weight.requires_grad:
                    norm.eval()
        return self

    @functools.cached_property
    def _batch_norms(self) -> list[_BatchNorm]:
        return list(get_batch_norms(self).values())

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Sets every dropout probability to zero. `.eval()` would also turn off gradient checkpointing."""
        settings: list[tuple[object, str, object]] = [
            (module, "p", module.p)
            for module in self.modules()
            if isinstance(module, nn.Dropout) or ("Dropout" in type(module).__name__ and "p" in vars(module))
        ]
        settings += [
            (owner, name, value)
            for owner in (*self.modules(), self.config)
            for name, value in vars(owner).items()
            if isinstance(value, float | dict) and DROPOUT_SETTING.fullmatch(name)
        ]
        for owner, name, value in settings:  # PEFT's layers keep a probability for each adapter, in a dict
            setattr(owner, name, dict.fromkeys(value, 0.0) if isinstance(value, dict) else 0.0)
        try:
            yield
        finally:
            for owner, name, value in settings:
                setattr(owner, name, value)

    # The forward pass

    def get_collator(self, *, is_packed: bool, shares_prefixes: bool = True, alone: bool = False) -> Collator:
        """Returns a collator whose batches `forward` takes."""
        return PackedCollator(shares_prefixes) if is_packed else PaddedCollator(alone)

    def probe_examples(self) -> list[Example]:
        """Returns two completions of one prompt, and another example. For a VLM, each starts with an image."""
        ids = np.resize(self.tokenizer.encode(PROBE_TEXT, add_special_tokens=False), 16)
        if len(set(ids)) == 1:  # the tokenizer knows no words
            ids = np.arange(16) % len(self.tokenizer)
        sequences = [ids, np.concatenate([ids[:6], ids[9:]]), ids[4:]]
        if self.is_vlm:
            sequences = [np.concatenate([[PROBE_IMAGE_ID, PROBE_IMAGE_ID], ids]) for ids in sequences]
        first, second, other = (Tokens(ids, (np.arange(len(ids)) > 0) & (ids >= 0)) for ids in sequences)
        return [Example((first, second)), Example((other,))]

    def get_probe_output(self, outputs: Outputs) -> Tensor:
        """Returns the output by which two ways of running the probe examples are compared."""
        return outputs["token_log_probs" if "token_log_probs" in outputs else "values"]

    def forward(
        self, batch: Batch | DecodingBatch, wants: Wants = Wants(), sharding: Sharding = UNSHARDED
    ) -> dict[str, Tensor]:
        """Returns the outputs that `harness.core.types.Outputs` describes, or `next_logits` for a decoding batch."""
        if isinstance(batch, DecodingBatch):
            return {"next_logits": self._decode(batch, sharding)}
        if isinstance(batch, PackedBatch):
            hidden, per_token, raw = self._run_packed(batch, wants, sharding)
        else:
            hidden, per_token, raw = self._run_padded(batch, wants, sharding)
        targets = batch.targets
        outputs = {"target_counts": targets.counts, **per_token}
        if wants.log_probs:
            # Preference losses subtract sums of thousands of terms, which fp32 would blur.
            log_probs = per_token["token_log_probs"].double()
            outputs["log_probs"] = log_probs.new_zeros(len(targets.counts)).index_add(0, targets.groups, log_probs)
        if wants.values:
            outputs["values"] = getattr(self, f"{self._active_head}_head")(hidden)
        if wants.router_loss:
            top_k = self.config.num_experts_per_tok
            outputs["router_loss"] = compute_balancing_losses(raw.router_logits, targets.places, top_k)
        return outputs

    def embed_inputs(self, batch: Batch | DecodingBatch, sharding: Sharding = UNSHARDED) -> dict[str, Tensor]:
        """Returns `input_ids` or `inputs_embeds`, as a keyword argument for `lm`."""
        return self.input_embedder(batch.input_ids, batch.images, sharding.max_over_ranks)

    def unpacked_lm(self) -> PreTrainedModel:
        """Returns `lm`, switched back to its own attention for calls that are not packed."""
        self.config._attn_implementation = self._own_attention
        return self.lm

    def _run_packed(self, batch: PackedBatch, wants: Wants, sharding: Sharding) -> LmOutputs:
        self.config._attn_implementation = PACKED_ATTENTION
        raw = get_base_model(self.lm)(
            **self.embed_inputs(batch, sharding),
            position_ids=batch.position_ids,
            # With no mask, transformers would search the positions for sequence starts, and wait for the device.
            attention_mask=torch.ones_like(batch.input_ids),
            segments=batch.segments,
            **_get_lm_options(wants),
        )
        hidden = _select_targets(raw.last_hidden_state, batch)
        if not wants.log_probs:
            return LmOutputs(hidden, {"hidden_states": hidden} if wants.head_inputs else {}, raw)
        head = self.lm.get_output_embeddings()
        ids = batch.targets.ids
        aux = batch.targets.aux_states
        if sharding.has_unsharded_layers and is_plain_and_frozen(head, self.config) and not wants.token_functions:
            return LmOutputs(hidden, run_frozen_head(head, hidden, ids, aux, wants), raw)
        # A head that stays unsharded throughout the pass needs no agreement on the number of chunks.
        max_over_ranks = int if sharding.has_unsharded_layers else sharding.max_over_ranks
        return LmOutputs(hidden, run_chunked_head(head, self.config, hidden, ids, aux, wants, max_over_ranks), raw)

    def _run_padded(self, batch: PaddedBatch, wants: Wants, sharding: Sharding) -> LmOutputs:
        lm = self.unpacked_lm()
        inputs = {
            **self.embed_inputs(batch, sharding),
            "attention_mask": batch.attention_mask,
            **_get_lm_options(wants),
            **batch.continuing,
        }
        if not wants.log_probs and not wants.head_inputs:
            raw = get_base_model(lm)(**inputs)
            return LmOutputs(_select_targets(raw.last_hidden_state, batch), {}, raw)
        raw = lm(**inputs, output_hidden_states=wants.values)
        hidden = _select_targets(raw.hidden_states[-1], batch) if wants.values else None
        logits = _select_targets(raw.logits, batch)
        if not wants.log_probs:
            return LmOutputs(hidden, {"logits": logits}, raw)
        return LmOutputs(hidden, compute_token_outputs(logits, batch.targets.ids, batch.targets.aux_states, wants), raw)

    def _decode(self, batch: DecodingBatch, sharding: Sharding) -> Tensor:
        accepted = inspect.signature(self.lm.forward).parameters
        optional = dict.fromkeys(CACHE_ARGUMENTS, batch.cache)
        optional |= {"position_ids": batch.position_ids, "logits_to_keep": 1}
        options = {name: value for name, value in optional.items() if name in accepted}
        raw = self.unpacked_lm()(
            **self.embed_inputs(batch, sharding), attention_mask=batch.attention_mask, use_cache=True, **options
        )
        logits: Tensor = raw.logits[:, -1, : len(self.tokenizer)]  # any later entries only pad the vocabulary
        return logits


def _get_lm_options(wants: Wants) -> dict[str, bool]:
    options = {"use_cache": False}
    if wants.router_loss:
        options["output_router_logits"] = True
    return options


def _select_targets(outputs: Tensor, batch: Batch) -> Tensor:
    """Keeps the positions that predict the supervised tokens."""
    return outputs.flatten(0, 1).index_select(0, batch.targets.positions)
