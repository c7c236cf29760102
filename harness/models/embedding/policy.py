"""The root module of an embedding model."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from harness.core.types import Example, Outputs, Tokens, Wants
from harness.models.embedding.collate import (
    Features,
    PackedTextCollator,
    PaddedTextCollator,
    TextBatch,
    collate_bags,
    collate_packed,
    collate_padded,
)
from harness.models.embedding.routes import EmbeddingRoutes, Route, is_static, skips_prompts
from harness.models.introspection import get_transformers
from harness.models.io.sources import ModelSource
from harness.models.packing.attention import PACKED_ATTENTION
from harness.models.packing.collate import Collator, PackedCollator, PaddedCollator
from harness.models.packing.segments import to_device
from harness.models.policy import PROBE_TEXT, UNSHARDED, Policy, Sharding

if TYPE_CHECKING:  # sentence-transformers is optional
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Transformer

EMBEDDER = "embedder"
DUMMY_TEXT = Tokens(np.zeros(1, dtype=np.int32), np.ones(1, dtype=bool))


class EncoderDict(nn.ModuleDict):
    """A model's transformers by subfolder. It is the policy's `lm`, unless one transformer is in the top folder."""

    def __init__(self, by_folder: Mapping[str, PreTrainedModel]) -> None:
        super().__init__(by_folder)
        self.config = next((model.config for model in by_folder.values()), PreTrainedConfig(hidden_size=0))
        for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            setattr(self, name, {part for model in by_folder.values() for part in getattr(model, name) or ()})


class EmbeddingPolicy(Policy):
    """A policy that returns one embedding for each text.

    The method works on the transformers in `lm`. The other modules are in `embedder`, and always train.
    """

    peft_task = "FEATURE_EXTRACTION"

    def __init__(
        self,
        lm: PreTrainedModel,
        embedder: SentenceTransformer,
        source: ModelSource,
        original: EmbeddingPolicy | None = None,
    ) -> None:
        """`original` is the policy that this one is a copy of, whose modules no engine has sharded."""
        super().__init__(lm, embedder.tokenizer, source)
        self.embedder = embedder
        self.routes = EmbeddingRoutes(embedder)
        self.active_routes: list[Route] = original.active_routes if original else self.routes.names
        """Every forward pass runs all of these, so that all ranks make the same calls."""
        self._original: tuple[EmbeddingPolicy] = (original or self,)  # in a tuple, or it would be a child module
        self._own_attentions = {model: model.config._attn_implementation for model in get_transformers(lm)}

    def with_lm(self, lm: PreTrainedModel) -> EmbeddingPolicy:
        (original,) = self._original
        # The copy of the embedder refers to the new transformers, and shares the processors.
        memo = {id(old): new for old, new in zip(get_transformers(original.lm), get_transformers(lm), strict=True)}
        processors = (vars(module).get("processor") for module in original.embedder.modules())
        memo |= {id(processor): processor for processor in processors}
        return EmbeddingPolicy(lm, copy.deepcopy(original.embedder, memo), self.source, original)

    def restrict_routes(self, routes: Collection[Route]) -> None:
        """Leaves out the routes that the run's data does not use."""
        self.active_routes = [route for route in self.routes.names if route in routes]

    def finalize_trainable(self) -> None:
        self.embedder.requires_grad_(True)
        for pooler in filter(None, (getattr(model, "pooler", None) for model in get_transformers(self.lm))):
            pooler.requires_grad_(False)  # nothing reads the output of BERT's pooler

    def can_decode(self) -> bool:
        return False

    def get_collator(self, layout: PackedCollator | PaddedCollator) -> Collator:
        """Each example is one text, whose tokens may attend to later ones, so no prefix is shared."""
        is_packed = isinstance(layout, PackedCollator)
        alone = isinstance(layout, PaddedCollator) and layout.alone
        collator = PackedTextCollator(shares_prefixes=False) if is_packed else PaddedTextCollator(alone)
        return cast(Collator, collator)  # its batches are of the type that this class's `forward` takes

    def probe_examples(self) -> list[Example]:
        """Returns three texts of different lengths for each route."""
        return [
            Example((self.routes.encode(text, "", route, 32)[0],), {"route": route})
            for route in self.active_routes
            for text in (PROBE_TEXT, PROBE_TEXT[:20], PROBE_TEXT[30:])
        ]

    def get_probe_output(self, outputs: Outputs) -> Tensor:
        """Scales the entries to about 1, so that the tolerances for log-probabilities apply."""
        embeddings = outputs["embeddings"]
        return embeddings / embeddings.square().mean(dim=1, keepdim=True).sqrt()

    def forward(  # type: ignore[override]
        self, batch: TextBatch, wants: Wants = Wants(), sharding: Sharding = UNSHARDED
    ) -> dict[str, Tensor]:
        """Returns `embeddings`, in the order of the examples."""
        default = self.routes.default if self.routes.default in self.active_routes else self.active_routes[0]
        routes = [example.fields.get("route") or default for example in batch.examples]
        embedded: list[Tensor] = []
        order = np.zeros(len(routes), dtype=np.int64)
        for route in self.active_routes:
            indices = [index for index, each in enumerate(routes) if each == route]
            order[indices] = sum(map(len, embedded)) + np.arange(len(indices))
            texts = [batch.examples[index].sequences[0] for index in indices]
            embedded.append(self._embed(texts or [DUMMY_TEXT], route, batch))
        return {"embeddings": torch.cat(embedded).index_select(0, to_device(order, batch.device))}

    def _embed(self, texts: Sequence[Tokens], route: Route, batch: TextBatch) -> Tensor:
        first, *others = self.routes.get_modules(route)
        features = first(self._collate([ids for ids, _ in texts], first, batch))
        prompt_lengths = np.array([is_pooled.argmax() for _, is_pooled in texts])
        for module in others:
            if skips_prompts(module):
                features = _pool_after_prompts(module, features, prompt_lengths)
            else:
                features = module(features)
        embeddings: Tensor = features["sentence_embedding"].float()
        return embeddings

    def _collate(self, texts: Sequence[np.ndarray], first: Transformer, batch: TextBatch) -> Features:
        """Returns the input of a route's first module, and switches its attention to match."""
        if is_static(first):
            return collate_bags(texts, batch.device)
        if batch.is_packed:
            first.config._attn_implementation = PACKED_ATTENTION
            features = collate_packed(texts, first.model, batch.device)
        else:
            first.config._attn_implementation = self._own_attentions[first.model]
            features = collate_padded(texts, first.tokenizer.pad_token_id, batch.device)
        return features | {"modality": "text" if "text" in first.modality_config else "message"}

    def describe(self) -> dict[str, object]:
        """Returns the fields of `harness.models.io.sources.EmbeddingSpec`, for a checkpoint."""
        spec = self.source.embedding
        assert spec
        structure = spec.structure and (spec.structure.name, spec.structure.revision)
        prompts = {"prompts": self.embedder.prompts, "default_prompt": self.embedder.default_prompt_name}
        return vars(spec) | {"structure": structure} | prompts

    def save_modules(self, weights: Mapping[str, Tensor], folder: Path) -> dict[PreTrainedModel, Path]:
        """Writes everything but the transformers' weights, and returns the folder for each transformer.

        It writes a copy with the given weights, since an engine may have sharded this policy's modules.
        """
        from harness.models.embedding.st_io import save_sentence_transformer

        embedder = self.with_lm(self.lm).embedder
        for name, tensor in weights.items():
            embedder.get_parameter(name).data = tensor
        return save_sentence_transformer(embedder, folder)

    def to_sentence_transformer(self) -> SentenceTransformer:
        """Puts the transformers back into the `SentenceTransformer`, and returns it. The policy is then unusable."""
        for module in list(self.embedder.modules()):
            if not is_static(module):
                module.add_module("model", vars(module).pop("model"))
        return self.embedder


def _pool_after_prompts(pooling: nn.Module, features: Features, prompt_lengths: np.ndarray) -> Features:
    """Pools once for each length of prompt. The module takes only one, and a micro-batch mixes columns."""
    lengths, length_indices = np.unique(prompt_lengths, return_inverse=True)
    # Calling `forward` skips the module's hooks. ZeRO-3 hangs unless all ranks call each module equally often.
    results = [pooling.forward(features | {"prompt_length": int(length)}) for length in lengths]
    pooled = torch.cat([result["sentence_embedding"] for result in results])
    count = len(prompt_lengths)
    indices = to_device(length_indices * count + np.arange(count), pooled.device)
    return features | {"sentence_embedding": pooled.index_select(0, indices)}
