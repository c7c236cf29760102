"""The files that a model's name refers to: base weights, and the adapters or checkpoints on top of them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from harness.core.errors import UserError
from harness.models.adapters.constants import PeftConfigDict, is_lora
from harness.models.io.records import CheckpointOrigin, CustomAdapterConfig, QuantizationRecord, VlmRecord
from harness.models.settings import TransferSettings
from harness.models.vlm.families import VLM_FAMILIES
from harness.models.vlm.settings import VisionSettings
from harness.storage.cache import cached_file_hash, hash_json
from harness.storage.remote import hub
from harness.storage.run_folder import CHECKPOINT_MANIFEST, JsonObject

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CUSTOM_ADAPTER_CONFIG = "tuneharness_adapter.json"
"""The config of an adapter that a method's own hooks saved."""
QUANTIZATION_FILE = "base_quantization.json"
MODULES_FILE = "modules.json"
BUNDLED_BASE = "base"
"""The folder inside an adapter's that holds its base model, when that model exists nowhere else."""
UNWANTED_FILES = ("*/*", "consolidated*")  # other formats of the same weights


@dataclass(frozen=True)
class ModelRepo:
    """A folder of model files, with its path or its name on the hub."""

    name: str
    folder: Path
    revision: str | None = None
    """The commit, if it is on the hub."""
    is_from_scratch: bool = False
    """Whether only its config and tokenizer are used, and the weights are initialised at random."""

    @property
    def is_sentence_transformer(self) -> bool:
        """Whether the folder is in the format of sentence-transformers."""
        return (self.folder / MODULES_FILE).exists()

    def local_files(self) -> list[Path]:
        """Returns the weights and their configs. A commit on the hub cannot change, so none are listed for it."""
        weights = () if self.is_from_scratch else self.folder.glob("*.safetensors")
        files = [*weights, self.folder / "config.json", self.folder / ADAPTER_CONFIG]
        if self.is_sentence_transformer:
            files = [
                *self.folder.rglob("*.safetensors"),
                *self.folder.rglob("*config.json"),
                self.folder / MODULES_FILE,
            ]
        files.append(self.folder / CUSTOM_ADAPTER_CONFIG)
        return [] if self.revision else sorted(filter(Path.exists, files))

    def fingerprint(self, cache: Path) -> str:
        """Returns a hash that identifies the weights."""
        content = self.revision or hash_json([cached_file_hash(file, cache) for file in self.local_files()])
        return hash_json(content, "blank") if self.is_from_scratch else content

    def fetch_weights(self, key: str) -> None:
        """Downloads the weights if they are on the hub. `key` is the setting that named the model, for messages."""
        if self.is_from_scratch:
            return
        if self.revision:
            hub.download(key, self.name, "model", self.revision, ["*.safetensors"], UNWANTED_FILES)
        if not any(self.folder.glob("**/*.safetensors" if self.is_sentence_transformer else "*.safetensors")):
            raise UserError(
                f"{key}: {self.name} has no safetensors weights, and pickles are never loaded. If you trust "
                "it, load it with transformers, call save_pretrained, and name that folder."
            )

    def config(self) -> JsonObject:
        """Returns the content of `config.json`, or nothing if it is unreadable. Loading the model then reports why."""
        try:
            return dict(json.loads((self.folder / "config.json").read_text(encoding="utf-8")))
        except (OSError, TypeError, ValueError):
            return {}


def open_local_repo(folder: Path) -> ModelRepo:
    """Returns the repository in a local folder. The base inside a checkpoint has a config and no weights."""
    is_in_checkpoint = folder.name == BUNDLED_BASE and (folder.parent / CHECKPOINT_MANIFEST).exists()
    return ModelRepo(str(folder.absolute()), folder, is_from_scratch=is_in_checkpoint)


def holds_adapter(folder: Path) -> bool:
    """Returns whether the folder holds an adapter, in PEFT's format or in a method's own."""
    return (folder / ADAPTER_CONFIG).exists() or (folder / CUSTOM_ADAPTER_CONFIG).exists()


@dataclass(frozen=True)
class VlmSpec:
    """The vision encoders to attach to a language model, and the new projector between them."""

    towers: tuple[ModelRepo, ...]
    connector: str
    vision: VisionSettings
    seed: int

    def describe(self) -> VlmRecord:
        return {
            "towers": [{"name": tower.name, "revision": tower.revision} for tower in self.towers],
            "connector": self.connector,
            "vision": self.vision.model_dump(mode="json"),
            "seed": self.seed,
        }


class ModelExpansion(NamedTuple):
    """The tokens, layers and vision encoders that a run adds to a model before training."""

    tokens: Sequence[str] = ()
    layers: int = 0
    vlm: VlmSpec | None = None


@dataclass(frozen=True)
class EmbeddingSpec:
    """How a transformer is used as an embedding model. None leaves a choice to the model's files."""

    structure: ModelRepo | None = None
    """The modules that sentence-transformers saved. Without them, the transformer's output is only pooled."""
    pooling: str | None = None
    pool_prompt: bool | None = None
    prompts: dict[str, str] | None = None
    default_prompt: str | None = None


@dataclass(frozen=True)
class WeightDelta:
    """An adapter, or the trained weights in a checkpoint, to be applied on top of a base model."""

    repository: ModelRepo
    adapter_config: PeftConfigDict | None
    """The config of an adapter in PEFT's format."""
    origin: CheckpointOrigin | None = None
    """For a checkpoint, the description of the model that its weights apply to."""
    expansion: ModelExpansion = ModelExpansion()
    """What a checkpoint's run added. An adapter has new tokens in its tokenizer, and other additions in its base."""
    embedding: EmbeddingSpec | None = None
    custom_config: CustomAdapterConfig | None = None
    """The config of an adapter that its method's hooks load."""

    @property
    def is_adapter(self) -> bool:
        return bool(self.adapter_config or self.custom_config)

    @property
    def recorded_base(self) -> tuple[str | None, str | None]:
        """The name and the revision that its base model had when it was saved."""
        if self.origin:
            return self.origin["name"], self.origin["revision"]
        if self.custom_config:
            return self.custom_config["base_model_name_or_path"], self.custom_config["revision"]
        config = self.adapter_config or {}
        return config.get("base_model_name_or_path"), config.get("revision")

    @property
    def quantized_as(self) -> QuantizationRecord | None:
        """How its base model was quantized during training."""
        file = self.repository.folder / QUANTIZATION_FILE
        if file.exists():
            return json.loads(file.read_text())
        return self.origin["quantization"] if self.origin else None


@dataclass(frozen=True)
class ScratchInit:
    """How a run initialises a model from scratch: at random, optionally blended with a trained model's weights."""

    seed: int
    named: "ModelSource"
    reference: "ModelSource | None"
    transfer: TransferSettings
    keeps_vocabulary: bool = True

    @property
    def has_weights(self) -> bool:
        return bool(self.named.deltas) or not self.named.base.is_from_scratch

    @property
    def models(self) -> list["ModelSource"]:
        return [self.named, *filter(None, [self.reference])]


@dataclass(frozen=True)
class ModelSource:
    """Everything that is needed to load a model: its base, the deltas on top of it, and the run's additions."""

    key: str
    """The setting that named it, for messages."""
    base: ModelRepo
    tokenizer_folder: Path
    trust_remote_code: bool
    deltas: tuple[WeightDelta, ...] = ()
    chat_template: str | None = None
    parents: tuple[str, ...] = ()
    """The runs and checkpoints among the names that were given."""
    revision: str | None = None
    """The commit of what was named, if that is on the hub."""
    expansion: ModelExpansion = ModelExpansion()
    """What this run adds, on top of the deltas."""
    tokenizer: ModelRepo | None = None
    """The tokenizer, if it was named separately from the model."""
    image_options: dict[str, JsonValue] = field(default_factory=dict)
    attention: str | None = None
    embedding: EmbeddingSpec | None = None
    scratch_init: ScratchInit | None = None

    @property
    def expansions(self) -> list[ModelExpansion]:
        return [*(delta.expansion for delta in self.deltas), self.expansion]

    @property
    def is_expanded(self) -> bool:
        """Whether the model has layers or components that are not in its base's files."""
        return any(expansion.layers or expansion.vlm for expansion in self.expansions)

    @property
    def vlm(self) -> VlmSpec | None:
        return next(filter(None, (expansion.vlm for expansion in self.expansions)), None)

    @property
    def towers(self) -> tuple[ModelRepo, ...]:
        return self.vlm.towers if self.vlm else ()

    @property
    def is_vlm(self) -> bool:
        return bool(self.vlm) or self.base.config().get("model_type") in VLM_FAMILIES

    @property
    def processor_folder(self) -> Path:
        """The folder of the last adapter that was saved with a processor, or else that of the base."""
        folders = [repository.folder for repository in self.repositories]
        return next((folder for folder in reversed(folders) if any(folder.glob("*processor_config.json"))), folders[0])

    @property
    def repositories(self) -> list[ModelRepo]:
        return [self.base, *(delta.repository for delta in self.deltas)]

    @property
    def last_adapter_config(self) -> PeftConfigDict | None:
        """The PEFT config of the last delta, if that is a LoRA adapter."""
        config = self.deltas[-1].adapter_config if self.deltas else None
        return config if is_lora(config) else None

    @property
    def has_bundled_base(self) -> bool:
        """Whether the base model lies inside the folder of the last adapter."""
        return bool(self.deltas) and self.base.folder == self.deltas[-1].repository.folder / BUNDLED_BASE

    @property
    def _input_models(self) -> list["ModelSource"]:
        """The models whose weights are read."""
        return self.scratch_init.models if self.scratch_init else [self]

    def local_files(self) -> list[Path]:
        return [file for repository in self._inputs() for file in repository.local_files()]

    def fingerprint(self, cache: Path) -> str:
        return hash_json([repository.fingerprint(cache) for repository in self._inputs()])

    def fingerprints(self, cache: Path) -> dict[str, str]:
        """Returns the fingerprint of each local folder of weights, by its absolute path."""
        local = (repository for repository in self._inputs() if Path(repository.name).is_absolute())
        return {repository.name: repository.fingerprint(cache) for repository in local}

    def sentencepiece_files(self) -> list[Path]:
        """Returns the tokenizer's files that transformers does not save again, but that llama.cpp's converter needs."""
        own = sorted(self.tokenizer_folder.glob("*.model"))
        # An adapter that another tool saved may have the base's tokenizer without them.
        return own if own or self.tokenizer else sorted(self.base.folder.glob("*.model"))

    def _inputs(self) -> list[ModelRepo]:
        return [*(repository for model in self._input_models for repository in model.repositories), *self.towers]

    def fetch_weights(self) -> None:
        for model in self._input_models:
            model.base.fetch_weights(model.key)
        for tower in self.towers:
            tower.fetch_weights("model.vision_tower")
