"""Resolving a model's name to its files, on disk or on the hub. This needs no torch."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.core.errors import UserError, first_line
from harness.core.settings.base import SCRATCH
from harness.models.adapters.constants import BASE_CHANGING_INITS, PeftConfigDict
from harness.models.adapters.peft_types import REFUSED_TYPES
from harness.models.adapters.renaming import ModuleRenaming
from harness.models.io.records import CheckpointOrigin, CustomAdapterConfig, ExpansionRecord
from harness.models.io.results.base_locator import BaseModelLocator
from harness.models.io.results.integrity import check_integrity
from harness.models.io.results.recorded_paths import RecordedPaths
from harness.models.io.sources import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BUNDLED_BASE,
    CUSTOM_ADAPTER_CONFIG,
    MODULES_FILE,
    UNWANTED_FILES,
    EmbeddingSpec,
    ModelExpansion,
    ModelRepo,
    ModelSource,
    VlmSpec,
    WeightDelta,
    open_local_repo,
)
from harness.models.vlm.settings import VisionSettings
from harness.storage.atomic import write_text
from harness.storage.cache import hash_json
from harness.storage.remote import hub
from harness.storage.result_manifest import read_result_manifest
from harness.storage.run_folder import CHECKPOINT_MANIFEST, JsonObject, RunFolder, read_checkpoint_manifest
from harness.storage.stable_links import strip_stable_link

log = logging.getLogger(__name__)
EXPORTED_FILES = ("onnx/*", "openvino/*")
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", ADAPTER_WEIGHTS)


@dataclass(frozen=True)
class ModelResolver:
    """Finds the files of models. `key` and `adapters_key` are the settings that name them, for messages."""

    key: str
    adapters_key: str
    trust_remote_code: bool
    cache: Path
    bases: tuple[ModelRepo, ...] = ()
    """The models that the user has named to stand for base models that are no longer at their recorded paths."""

    def find(self, name: str, revision: str | None, adapters: Sequence[str]) -> ModelSource:
        """Returns the source of a model, an adapter, a run or a checkpoint, with further adapters on top."""
        source = self._source(name, revision, self.key)
        for adapter in adapters:
            repository = self.repository(adapter, None, self.adapters_key)
            delta = self._read_delta(repository, self.adapters_key)
            if delta is None or not delta.is_adapter:
                raise UserError(f"{self.adapters_key}: {adapter} holds no adapter. Give it as {self.key}.")
            made_on, _ = delta.recorded_base
            if strip_stable_link(str(made_on)) != source.base.name:
                log.warning("The adapter %s was made on %s, not on %s.", adapter, made_on, source.base.name)
            source = _with_delta(source, delta)
        return replace(source, parents=tuple(filter(_is_run_output, (name, *adapters))))

    def find_architecture(self, name: str, revision: str | None) -> ModelSource:
        """Returns a source without weights. `name` is a model whose config is used, or a `model_type`."""
        if "/" in name:
            source = self.find(name, revision, [])
            if source.deltas:
                raise UserError(f"{self.key}: {name} is an adapter or a checkpoint. Name a full model after {SCRATCH}")
            return replace(source, base=replace(source.base, name=SCRATCH + name, is_from_scratch=True), parents=())
        folder = self.cache / "models" / hash_json(name)
        write_text(folder / "config.json", json.dumps({"model_type": name}))
        return ModelSource(
            self.key, ModelRepo(SCRATCH + name, folder, is_from_scratch=True), folder, self.trust_remote_code
        )

    def _source(self, name: str, revision: str | None, key: str) -> ModelSource:
        repository = self.repository(name, revision, key)
        delta = self._read_delta(repository, key)
        if delta is not None:
            return replace(_with_delta(self._find_base(delta, key), delta), revision=repository.revision)
        if not (repository.is_sentence_transformer or (repository.folder / "config.json").exists()):
            raise UserError(f"{key}={name} has no config.json. Name a model, an adapter, a run or a checkpoint.")
        _check_has_no_plugin_tensors(repository, key)
        source = ModelSource(self.key, repository, repository.folder, self.trust_remote_code)
        return replace(source, revision=repository.revision, embedding=_get_embedding_spec(repository))

    def _find_base(self, delta: WeightDelta, key: str) -> ModelSource:
        """Returns the model that an adapter or a checkpoint applies to."""
        key = f"{key}: the base of {delta.repository.name}"
        bundled_base = delta.repository.folder / BUNDLED_BASE
        if bundled_base.is_dir():
            source = self._source(str(bundled_base), None, key)
        else:
            name, revision = self._locator.find_base(delta.repository, *delta.recorded_base, key)
            source = self._source(name, revision, key)
        return self._with_origin(source, delta, key) if delta.origin else source

    def _with_origin(self, source: ModelSource, checkpoint: WeightDelta, key: str) -> ModelSource:
        """Adds what the checkpoint's run had merged into its base, and the tokenizer that it named."""
        assert checkpoint.origin
        paths = RecordedPaths.from_saved_model(checkpoint.repository.folder)
        for name, revision in checkpoint.origin["merged"]:
            earlier = self._read_delta(self._find_recorded(paths, name, revision, key), key)
            if earlier is None:
                raise UserError(f"{key} includes {name}, which no longer holds an adapter or checkpoint.")
            source = _with_delta(source, earlier)
        tokenizer = checkpoint.origin["tokenizer"]
        return with_tokenizer(source, self._find_recorded(paths, *tokenizer, key)) if tokenizer else source

    def _find_recorded(self, paths: RecordedPaths, name: str, revision: str | None, key: str) -> ModelRepo:
        """Returns a repository that a checkpoint names, wherever it is now."""
        return self.repository(*self._locator.find_other(paths, name, revision, key), key)

    @property
    def _locator(self) -> BaseModelLocator:
        fix = f"Give the base as {self.key}, and the adapter in {self.adapters_key}."
        if self.key == self.adapters_key:  # a command that takes one model, and no settings
            fix = "Name the model with --base."
        return BaseModelLocator(self.bases, self.cache, fix)

    def with_bases(self, names: Sequence[str]) -> "ModelResolver":
        """Returns a resolver that also looks for missing base models among these."""
        bases = tuple(self.repository(os.path.expanduser(name), None, "--base") for name in names)  # noqa: PTH111
        for base in bases:
            if base.revision:
                base.fetch_weights("--base")
        return replace(self, bases=bases)

    def repository(self, name: str, revision: str | None, key: str) -> ModelRepo:
        """Returns the folder for a path or a hub id. From the hub, it downloads everything but a base's weights."""
        path = Path(name)
        if path.is_dir():
            if revision:
                raise UserError(f"{key}={name} is a folder, and a revision is for the hub. Remove the revision.")
            folder = _get_final_model(RunFolder(path), key) if RunFolder(path).holds_run() else path
            check_integrity(folder, key, self.cache)
            return open_local_repo(folder)
        if path.is_file():
            raise UserError(f"{key}={name} is a file. Name its folder.")
        if not hub.could_be_hub_id(name):
            raise UserError(f"{key}={name} is neither a folder nor a hub id.{hub.suggest_similar_path(name)}")
        wanted = [*SMALL_FILES, *(["*.py"] if self.trust_remote_code else [])]
        folder = hub.download(key, name, "model", revision, wanted, UNWANTED_FILES)
        if (folder / MODULES_FILE).exists():
            is_static = "StaticEmbedding" in (folder / MODULES_FILE).read_text(encoding="utf-8")
            wanted += ["*.safetensors" if is_static else "*/*.safetensors"]
            hub.download(key, name, "model", folder.name, wanted, EXPORTED_FILES)
        return ModelRepo(name, folder, folder.name)

    def _read_embedding_spec(self, stored: JsonObject | None, paths: RecordedPaths, key: str) -> EmbeddingSpec | None:
        if not stored:
            return None
        name, revision = stored["structure"] or (None, None)
        structure = self._find_recorded(paths, name, revision, key) if name else None
        return EmbeddingSpec(**{**stored, "structure": structure})

    def _read_expansion(self, stored: ExpansionRecord, paths: RecordedPaths, key: str) -> ModelExpansion:
        vlm = stored["joining"]
        if not vlm:
            return ModelExpansion(stored["tokens"], stored["layers"])
        towers = tuple(self._find_recorded(paths, tower["name"], tower["revision"], key) for tower in vlm["towers"])
        spec = VlmSpec(towers, vlm["connector"], VisionSettings(**vlm["vision"]), vlm["seed"])
        return ModelExpansion(stored["tokens"], stored["layers"], spec)

    def _read_delta(self, repository: ModelRepo, key: str) -> WeightDelta | None:
        """Returns the checkpoint or the adapter in the repository, or None if it holds neither."""
        folder = repository.folder
        try:
            if (folder / CHECKPOINT_MANIFEST).exists():
                return self._read_checkpoint(repository, key)
            if (folder / CUSTOM_ADAPTER_CONFIG).exists():
                return _read_custom_adapter(repository)
            if not (folder / ADAPTER_CONFIG).exists():
                return None
            config = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8-sig"))
        except (OSError, KeyError, ValueError) as error:
            raise UserError(f"{key}: cannot read {repository.name}: {first_line(error)}. Name another.") from None
        _check_is_supported_adapter(repository, config, key)
        if manifest := read_result_manifest(folder):
            config = ModuleRenaming(manifest.published_names).inverse().config(config)
        return WeightDelta(repository, config, embedding=_get_embedding_spec(repository))

    def _read_checkpoint(self, repository: ModelRepo, key: str) -> WeightDelta:
        origin: CheckpointOrigin = read_checkpoint_manifest(repository.folder)["parts"]["weights"]["values"]["origin"]
        paths = RecordedPaths.from_saved_model(repository.folder)
        expansion = self._read_expansion(origin["growth"], paths, key)
        embedding = self._read_embedding_spec(origin["embedding"], paths, key)
        custom_config = origin.get("custom_adapter")
        return WeightDelta(repository, origin["adapter_config"], origin, expansion, embedding, custom_config)


def _read_custom_adapter(repository: ModelRepo) -> WeightDelta:
    config: CustomAdapterConfig = json.loads((repository.folder / CUSTOM_ADAPTER_CONFIG).read_bytes())
    if not isinstance(config, dict) or not CustomAdapterConfig.__required_keys__ <= config.keys():
        raise ValueError(f"{CUSTOM_ADAPTER_CONFIG} is incomplete")
    if not (repository.folder / ADAPTER_WEIGHTS).exists():
        raise ValueError(f"{ADAPTER_WEIGHTS} is missing")
    return WeightDelta(repository, None, embedding=_get_embedding_spec(repository), custom_config=config)


def _check_is_supported_adapter(repository: ModelRepo, config: PeftConfigDict, key: str) -> None:
    kind = str(config.get("peft_type")).lower()
    if kind in REFUSED_TYPES:
        raise UserError(f"{key}: {repository.name} is a {kind} adapter, which is not supported: {REFUSED_TYPES[kind]}.")
    is_complete = "peft_type" in config and (kind != "lora" or {"r", "lora_alpha"} <= config.keys())
    if not is_complete or not (repository.folder / ADAPTER_WEIGHTS).exists():
        raise UserError(f"{key}: {repository.name} is not a PEFT adapter with an {ADAPTER_WEIGHTS}.")
    if str(config.get("init_lora_weights")).lower().startswith(BASE_CHANGING_INITS):
        raise UserError(
            f"{key}: {repository.name} was trained on a base that {config['init_lora_weights']} had changed. "
            "Convert it to a plain adapter first, with PEFT's path_initial_model_for_weight_conversion."
        )


def _check_has_no_plugin_tensors(repository: ModelRepo, key: str) -> None:
    manifest = read_result_manifest(repository.folder)
    if manifest and manifest.plugin_tensors:
        raise UserError(
            f"{key}: {repository.name} has {manifest.plugin_tensors[0].removeprefix('lm.')}, which a plug-in added. "
            "Only your own code can load it. A method that has a `save`, `load` or `merge` hook gives a result that "
            "loads here."
        )


def _get_embedding_spec(repository: ModelRepo) -> EmbeddingSpec | None:
    return EmbeddingSpec(repository) if repository.is_sentence_transformer else None


def as_embedding(source: ModelSource, pooling: str | None = None, pool_prompt: bool | None = None) -> ModelSource:
    """Returns the source for use as an embedding model."""
    for delta in source.deltas:
        is_causal_lora = (delta.adapter_config or {}).get("task_type") == "CAUSAL_LM"
        if not delta.embedding and (delta.origin or delta.custom_config or is_causal_lora):
            raise UserError(
                f"{source.key}: {delta.repository.name} goes on a language model, and stage=embed loads that without "
                "its head. Name a model from `harness export --merge`."
            )
    own = source.embedding or EmbeddingSpec()
    pool_prompt = own.pool_prompt if pool_prompt is None else pool_prompt
    return replace(source, embedding=replace(own, pooling=pooling or own.pooling, pool_prompt=pool_prompt))


def with_tokenizer(source: ModelSource, tokenizer: ModelRepo) -> ModelSource:
    return replace(source, tokenizer=tokenizer, tokenizer_folder=tokenizer.folder, chat_template=None)


def _with_delta(source: ModelSource, delta: WeightDelta) -> ModelSource:
    source = replace(source, deltas=(*source.deltas, delta), embedding=delta.embedding or source.embedding)
    if delta.origin:
        return replace(source, chat_template=delta.origin["chat_template"], image_options=delta.origin["image_options"])
    if (delta.repository.folder / "tokenizer_config.json").exists():
        return replace(source, tokenizer_folder=delta.repository.folder, tokenizer=None, chat_template=None)
    return source


def _get_final_model(run: RunFolder, key: str) -> Path:
    status = run.read_record()["status"]
    if status != "finished" or not run.model.is_dir():
        steps = run.checkpoint_steps()
        other = f", or name its checkpoint {run.checkpoint(steps[-1])}" if steps else ""
        other += "".join(
            f", or its earlier result {result.path}" for result in run.earlier_results() if result.holds_run()
        )
        raise UserError(f"{key}: the run {run.path} ({status}) has no final model. Finish it{other}.")
    return run.model


def _is_run_output(name: str) -> bool:
    path = Path(name)
    return (path / CHECKPOINT_MANIFEST).exists() or RunFolder(path).holds_run() or RunFolder(path.parent).holds_run()
