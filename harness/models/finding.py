"""From a model's name to its files, on disk or from the hub."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.config.base import SCRATCH
from harness.config.vision import Vision
from harness.errors import UserError
from harness.models.sources import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODULES,
    OWN_BASE,
    UNWANTED_FILES,
    Embedding,
    Growth,
    Joining,
    ModelSource,
    Patch,
    Repository,
)
from harness.storage import hub
from harness.storage.cache import digest
from harness.storage.files import write_text
from harness.storage.run_folder import CHECKPOINT_MANIFEST, RunFolder, read_manifest

log = logging.getLogger(__name__)

REWRITING_STARTS = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga")
EXPORTED_FILES = ("onnx/*", "openvino/*")
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", ADAPTER_WEIGHTS)


@dataclass(frozen=True)
class Finder:
    key: str
    adapters_key: str
    trust_remote_code: bool
    cache: Path

    def find(self, name: str, revision: str | None, adapters: Sequence[str]) -> ModelSource:
        source = self._source(name, revision, self.key)
        for adapter in adapters:
            repository = self.repository(adapter, None, self.adapters_key)
            patch = self._patch(repository, self.adapters_key)
            if patch is None or patch.adapter_config is None:
                raise UserError(f"{self.adapters_key}: {adapter} holds no adapter. Give it as {self.key}.")
            made_on = patch.adapter_config.get("base_model_name_or_path")
            if made_on != source.base.name:
                log.warning("The adapter %s was made on %s, not on %s.", adapter, made_on, source.base.name)
            source = _with_patch(source, patch)
        return replace(source, parents=tuple(filter(_is_ours, (name, *adapters))))

    def blank(self, name: str, revision: str | None) -> ModelSource:
        """`name` is a model whose shape is taken, or a kind of model, as transformers calls it."""
        if "/" in name:
            source = self.find(name, revision, [])
            if source.patches:
                raise UserError(f"{self.key}: {name} is an adapter or a checkpoint. Name a whole model after {SCRATCH}")
            return replace(source, base=replace(source.base, name=SCRATCH + name, is_blank=True), parents=())
        folder = self.cache / "models" / digest(name)
        write_text(folder / "config.json", json.dumps({"model_type": name}))
        return ModelSource(self.key, Repository(SCRATCH + name, folder, is_blank=True), folder, self.trust_remote_code)

    def _source(self, name: str, revision: str | None, key: str) -> ModelSource:
        repository = self.repository(name, revision, key)
        patch = self._patch(repository, key)
        if patch is not None:
            beneath = self._beneath(patch, key)
            self._check_base_is_unchanged(patch, beneath.base, key)
            return replace(_with_patch(beneath, patch), revision=repository.revision)
        if not (repository.has_modules or (repository.folder / "config.json").exists()):
            raise UserError(f"{key}={name} has no config.json. Name a model, an adapter, a run or a checkpoint.")
        source = ModelSource(self.key, repository, repository.folder, self.trust_remote_code)
        return replace(source, revision=repository.revision, embedding=_own_modules(repository))

    def _beneath(self, patch: Patch, key: str) -> ModelSource:
        key = f"{key}: the base of {patch.repository.name}"
        if origin := patch.origin:
            source = self._source(origin["name"] or str(patch.repository.folder / OWN_BASE), origin["revision"], key)
            for name, revision in origin["merged"]:
                earlier = self._patch(self.repository(name, revision, key), key)
                if earlier is None:
                    raise UserError(f"{key} includes {name}, which no longer holds an adapter or checkpoint.")
                source = _with_patch(source, earlier)
            name, revision = origin["tokenizer"] or (None, None)
            return with_tokenizer(source, self.repository(name, revision, key)) if name else source
        config, own_base = patch.adapter_config or {}, patch.repository.folder / OWN_BASE
        if own_base.is_dir():
            return self._source(str(own_base), None, key)
        if config.get("base_model_name_or_path") in (None, "", patch.repository.name):
            raise UserError(f"{key} is not recorded. Give it as {self.key}, and the adapter in {self.adapters_key}.")
        return self._source(config["base_model_name_or_path"], config.get("revision"), key)

    def _check_base_is_unchanged(self, patch: Patch, base: Repository, key: str) -> None:
        """Our runs only refer to their frozen weights, which change when the run that made them is made longer."""
        folder = patch.repository.folder
        run = RunFolder(folder.parent)
        record = read_manifest(folder)["run"] if patch.origin else run.read_record() if run.holds_run() else {}
        then = record.get("model", {})
        if then.get("name") == base.name and then["base_fingerprint"] != base.fingerprint(self.cache):
            raise UserError(
                f"{key}: {base.name} has changed since {folder} was trained on it. To combine them all the same, "
                f"give the first as {self.key} and the second in {self.adapters_key}."
            )

    def repository(self, name: str, revision: str | None, key: str) -> Repository:
        path = Path(name)
        if path.is_dir():
            if revision:
                raise UserError(f"{key}={name} is a folder, and a revision is for the hub. Remove the revision.")
            folder = _model_of_run(RunFolder(path), key) if RunFolder(path).holds_run() else path
            is_in_checkpoint = folder.name == OWN_BASE and (folder.parent / CHECKPOINT_MANIFEST).exists()
            return Repository(str(folder.absolute()), folder, is_blank=is_in_checkpoint)
        if path.is_file():
            raise UserError(f"{key}={name} is a file. Name its folder.")
        if not hub.could_be_hub_id(name):
            raise UserError(f"{key}={name} is neither a folder nor a hub id.{hub.nearest_path(name)}")
        wanted = [*SMALL_FILES, *(["*.py"] if self.trust_remote_code else [])]
        folder = hub.download(key, name, "model", revision, wanted, UNWANTED_FILES)
        if (folder / MODULES).exists():
            is_static = "StaticEmbedding" in (folder / MODULES).read_text(encoding="utf-8")
            wanted += ["*.safetensors" if is_static else "*/*.safetensors"]
            hub.download(key, name, "model", folder.name, wanted, EXPORTED_FILES)
        return Repository(name, folder, folder.name)

    def _embedding(self, stored: Mapping[str, Any] | None, key: str) -> Embedding | None:
        if not stored:
            return None
        name, revision = stored["structure"] or (None, None)
        structure = self.repository(name, revision, key) if name else None
        return Embedding(**{**stored, "structure": structure})

    def _growth(self, stored: Mapping[str, Any], key: str) -> Growth:
        if not (joined := stored["joining"]):
            return Growth(stored["tokens"], stored["layers"])
        towers = tuple(self.repository(tower["name"], tower["revision"], key) for tower in joined["towers"])
        joining = Joining(towers, joined["connector"], Vision(**joined["vision"]), joined["seed"])
        return Growth(stored["tokens"], stored["layers"], joining)

    def _patch(self, repository: Repository, key: str) -> Patch | None:
        folder = repository.folder
        try:
            if (folder / CHECKPOINT_MANIFEST).exists():
                origin = read_manifest(folder)["parts"]["weights"]["values"]["origin"]
                growth, embedding = self._growth(origin["growth"], key), self._embedding(origin["embedding"], key)
                return Patch(repository, origin["adapter_config"], origin, growth, embedding)
            if not (folder / ADAPTER_CONFIG).exists():
                return None
            config = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8-sig"))
        except (OSError, KeyError, ValueError) as error:
            raise UserError(f"{key}: cannot read {repository.name}: {error}. Name another.") from None
        if (
            config.get("peft_type") != "LORA"
            or not {"r", "lora_alpha"} <= config.keys()
            or not (folder / ADAPTER_WEIGHTS).exists()
        ):
            raise UserError(f"{key}: {repository.name} is not a LoRA adapter with an {ADAPTER_WEIGHTS}.")
        if str(config.get("init_lora_weights")).lower().startswith(REWRITING_STARTS):
            raise UserError(
                f"{key}: {repository.name} was trained on a base that {config['init_lora_weights']} had changed. "
                "Convert it to a plain adapter first, with PEFT's path_initial_model_for_weight_conversion."
            )
        return Patch(repository, config, embedding=_own_modules(repository))


def _own_modules(repository: Repository) -> Embedding | None:
    return Embedding(repository) if repository.has_modules else None


def as_embedding(source: ModelSource, pooling: str | None = None, pool_prompt: bool | None = None) -> ModelSource:
    for patch in source.patches:
        if not patch.embedding and (patch.origin or (patch.adapter_config or {}).get("task_type") == "CAUSAL_LM"):
            raise UserError(
                f"{source.key}: {patch.repository.name} goes on a language model, and stage=embed loads that without "
                "its head. Name a model from `harness export --merge`."
            )
    own = source.embedding or Embedding()
    pool_prompt = own.pool_prompt if pool_prompt is None else pool_prompt
    return replace(source, embedding=replace(own, pooling=pooling or own.pooling, pool_prompt=pool_prompt))


def with_tokenizer(source: ModelSource, tokenizer: Repository) -> ModelSource:
    return replace(source, tokenizer=tokenizer, tokenizer_folder=tokenizer.folder, chat_template=None)


def _with_patch(source: ModelSource, patch: Patch) -> ModelSource:
    source = replace(source, patches=(*source.patches, patch), embedding=patch.embedding or source.embedding)
    if patch.origin:
        return replace(source, chat_template=patch.origin["chat_template"], image_options=patch.origin["image_options"])
    if (patch.repository.folder / "tokenizer_config.json").exists():
        return replace(source, tokenizer_folder=patch.repository.folder, tokenizer=None, chat_template=None)
    return source


def _model_of_run(run: RunFolder, key: str) -> Path:
    status = run.read_record()["status"]
    if status != "finished" or not run.model.is_dir():
        steps = run.checkpoint_steps()
        other = f", or name its checkpoint {run.checkpoint(steps[-1])}" if steps else ""
        raise UserError(f"{key}: the run {run.path} ({status}) has no final model. Finish it{other}.")
    return run.model


def _is_ours(name: str) -> bool:
    path = Path(name)
    return (path / CHECKPOINT_MANIFEST).exists() or RunFolder(path).holds_run() or RunFolder(path.parent).holds_run()
