"""The root module. Everything that has weights is called through its `forward`, so that an engine sees every call."""

import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Self

import numpy as np
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from harness.core.method import Phase
from harness.core.settings.field_types import ParameterRole
from harness.core.types import Example, Outputs, Tokens, Wants
from harness.distributed.mesh import RankGroup
from harness.models.adapters.untrained_tokens import TemplateTokens
from harness.models.dropout import zero_dropout
from harness.models.fused.layer_range import run_layer_range
from harness.models.heads.lm_head import (
    compute_token_outputs,
    run_chunked_head,
    run_frozen_head,
    run_head_with_one_gradient,
)
from harness.models.heads.own_head import applies_only_its_head, compute_logits, has_frozen_head
from harness.models.heads.value_head import ValueHead
from harness.models.input_embedder import InputEmbedder, MaxOverRanks
from harness.models.introspection import (
    get_base_model,
    get_batch_norms,
    get_blocks,
    get_decoder,
    get_input_embeddings,
    get_lm_heads,
    get_transformers,
    is_multimodal,
)
from harness.models.io.save_info import SaveInfo
from harness.models.io.sources import ModelSource
from harness.models.moe.balance import compute_balancing_losses, count_expert_tokens
from harness.models.moe.routers import find_score_function, get_routers, prepare_routers, record_routing
from harness.models.packing.attention import make_packed_inputs
from harness.models.packing.collate import (
    Batch,
    Collator,
    PackedBatch,
    PackedCollator,
    PaddedBatch,
    PaddedCollator,
    Targets,
)
from harness.models.packing.context_parallel import TokenShare
from harness.models.packing.decoding import (
    CACHE_ARGUMENTS,
    DecodingBatch,
    PackedDecodingBatch,
    decode_packed,
    decode_padded,
)
from harness.models.vlm.image_embedder import ImageEmbedder
from harness.models.vlm.image_processing import ImageTiler
from harness.models.vlm.vision_encoders import get_component, get_vision_layers, is_vlm
from harness.storage.images import PROBE_IMAGE_ID

PROBE_TEXT = "The river rose in the night, and by morning the low field had become a lake with a fence in it."


class Sharding(NamedTuple):
    """What a forward pass must know about the engine that runs it. The engine passes it to each call."""

    has_unsharded_layers: bool = True
    """False under an engine that gathers a weight only while its own module runs."""
    max_over_ranks: MaxOverRanks = int
    cp: RankGroup = RankGroup()
    """The ranks that divide the tokens of each packed micro-batch among them."""


UNSHARDED = Sharding()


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
        routers = get_routers(lm)
        prepare_routers(routers)
        self.router_score_function = find_score_function(routers[0]) if routers else None
        """How a mixture of experts turns its routers' logits into probabilities, where that is known."""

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
        if self.is_vlm:
            return [*get_vision_layers(self.lm), *self.decoder_blocks()]
        return [block for model in get_transformers(self.lm) for block in get_blocks(model)]

    def decoder_blocks(self) -> list[nn.Module]:
        models = [get_decoder(self.lm)] if is_multimodal(self.lm) else get_transformers(self.lm)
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
        """Corrects what trains, after the method has chosen. Of a model that is used for text only, just that part."""
        if is_multimodal(self.lm) and not self.is_vlm:
            used = nn.ModuleList([get_decoder(self.lm), self.lm.get_input_embeddings(), *get_lm_heads(self.lm)])
            for parameter in set(self.lm.parameters()) - set(used.parameters()):
                parameter.requires_grad_(False)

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
            if is_multimodal(self.lm) and not self.is_vlm:
                # In training, the module that joins the parts may demand inputs that only a processor makes.
                get_base_model(self.lm).training = get_base_model(self.lm) is get_decoder(self.lm)
        return self

    @functools.cached_property
    def _batch_norms(self) -> list[_BatchNorm]:
        return list(get_batch_norms(self).values())

    def without_dropout(self) -> AbstractContextManager[None]:
        """Sets every dropout probability to zero. `.eval()` would also turn off gradient checkpointing."""
        return zero_dropout(self, self.config)

    # The forward pass

    def get_collator(self, layout: PackedCollator | PaddedCollator) -> Collator:
        """Returns a collator with that layout, whose batches `forward` takes."""
        return layout

    @functools.cached_property
    def _applies_only_its_head(self) -> bool:
        return applies_only_its_head(self.lm)

    @property
    def has_plain_frozen_head(self) -> bool:
        """Whether the logits are one matmul with frozen weights."""
        head = self.lm.get_output_embeddings()
        is_frozen = not any(parameter.requires_grad for parameter in head.parameters())
        return type(head) is nn.Linear and is_frozen and self._applies_only_its_head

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
        share = TokenShare(sharding.cp if isinstance(batch, PackedBatch) else RankGroup(), batch.input_ids.numel())
        if isinstance(batch, PackedBatch) and batch.lower_layers and batch.lower_layers.output is None:
            return {"hidden_states": self._run_layers(batch, self._make_lm_inputs(batch, sharding, share))}
        targets = batch.targets
        with record_routing() as routing:
            per_token = share.join_outputs(self._compute_per_token(batch, wants, sharding, share), targets)
        outputs = {"target_counts": targets.counts, **per_token}
        if wants.log_probs:
            # Preference losses subtract sums of thousands of terms, which fp32 would blur.
            log_probs = per_token["token_log_probs"].double()
            outputs["log_probs"] = log_probs.new_zeros(len(targets.counts)).index_add(0, targets.groups, log_probs)
        if wants.router_loss:
            scores = str(self.router_score_function)
            outputs["router_loss"] = compute_balancing_losses(routing, scores, targets.places, share)
        if wants.expert_counts and routing:
            outputs["expert_counts"] = count_expert_tokens(routing, targets.places, share)
        return outputs

    def embed_inputs(self, batch: Batch | DecodingBatch, sharding: Sharding = UNSHARDED) -> dict[str, Tensor]:
        """Returns `input_ids` or `inputs_embeds`, as a keyword argument for `lm`."""
        return self.input_embedder(batch.input_ids, batch.images, sharding.max_over_ranks)

    def unpacked_lm(self) -> PreTrainedModel:
        """Returns `lm`, switched back to its own attention for calls that are not packed."""
        self.config._attn_implementation = self._own_attention
        return self.lm

    def _compute_per_token(
        self, batch: Batch, wants: Wants, sharding: Sharding, share: TokenShare
    ) -> dict[str, Tensor]:
        """Returns the outputs that have an entry for each supervised token of this rank's share."""
        targets = share.cut_targets(batch.targets)
        inputs = self._make_lm_inputs(batch, sharding, share)
        if isinstance(batch, PaddedBatch) and batch.uses_own_logits and (wants.log_probs or wants.head_inputs):
            return self._compute_from_own_logits(inputs, targets, wants)
        hidden = _select_targets(self._run_layers(batch, inputs), targets)
        outputs = self._run_head(hidden, targets, wants, sharding) if wants.log_probs else {}
        if wants.head_inputs and not wants.log_probs:
            outputs["hidden_states"] = hidden
        if wants.values:
            outputs["values"] = getattr(self, f"{self._active_head}_head")(hidden)
        return outputs

    def _run_layers(self, batch: Batch, inputs: dict[str, object]) -> Tensor:
        if isinstance(batch, PackedBatch) and batch.lower_layers:
            return run_layer_range(get_base_model(self.lm), batch.lower_layers, inputs)
        hidden: Tensor = get_base_model(self.lm)(**inputs)[0]
        return hidden

    def _make_lm_inputs(self, batch: Batch, sharding: Sharding, share: TokenShare) -> dict[str, object]:
        """Returns the keyword arguments for `lm`, and switches it to the attention that they need."""
        inputs = {name: share.cut(tensor) for name, tensor in self.embed_inputs(batch, sharding).items()}
        if isinstance(batch, PaddedBatch):
            self.unpacked_lm()
            return {**inputs, "attention_mask": batch.attention_mask, "use_cache": False, **batch.continuing}
        return {
            **inputs,
            **make_packed_inputs(self.lm, share.cut(batch.position_ids), share.pad_segments(batch.segments)),
        }

    def _run_head(self, hidden: Tensor, targets: Targets, wants: Wants, sharding: Sharding) -> dict[str, Tensor]:
        if sharding.has_unsharded_layers and self.has_plain_frozen_head and not wants.token_functions:
            return run_frozen_head(self.lm.get_output_embeddings(), hidden, targets.ids, targets.aux_states, wants)
        # A head that stays unsharded throughout the pass needs no agreement on the number of chunks.
        max_over_ranks = int if sharding.has_unsharded_layers else sharding.max_over_ranks
        head = functools.partial(compute_logits, self.lm)
        vocab_size = self.config.vocab_size
        if wants.gradient_of and hidden.requires_grad and sharding.has_unsharded_layers and has_frozen_head(self.lm):
            return run_head_with_one_gradient(head, vocab_size, hidden, targets.ids, targets.aux_states, wants)
        return run_chunked_head(head, vocab_size, hidden, targets.ids, targets.aux_states, wants, max_over_ranks)

    def _compute_from_own_logits(self, inputs: dict[str, object], targets: Targets, wants: Wants) -> dict[str, Tensor]:
        raw = self.lm(**inputs, output_hidden_states=wants.values)
        logits = _select_targets(raw.logits, targets)
        if not wants.log_probs:
            return {"logits": logits}
        outputs = compute_token_outputs(logits, targets.ids, targets.aux_states, wants)
        if wants.values:
            hidden = _select_targets(raw.hidden_states[-1], targets)
            outputs["values"] = getattr(self, f"{self._active_head}_head")(hidden)
        return outputs

    def _decode(self, batch: DecodingBatch, sharding: Sharding) -> Tensor:
        inputs = self.embed_inputs(batch, sharding)
        if isinstance(batch, PackedDecodingBatch):
            logits = decode_packed(self.lm, batch, inputs)
        else:
            logits = decode_padded(self.unpacked_lm(), batch, inputs)
        return logits[:, : len(self.tokenizer)]  # any later entries only pad the vocabulary


def _select_targets(outputs: Tensor, targets: Targets) -> Tensor:
    """Keeps the positions that predict the supervised tokens."""
    return outputs.flatten(0, 1).index_select(0, targets.positions)
