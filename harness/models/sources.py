"""What a model's name stands for: base weights, and the adapters or checkpoints that go on top."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import UserError
from harness.storage import hub
from harness.storage.cache import digest, remembered_digest
from harness.storage.run_folder import CHECKPOINT_MANIFEST, RunFolder, read_manifest

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
QUANTIZATION_FILE = "base_quantization.json"
REWRITING_STARTS = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga")
OWN_BASE = "base"
"""The folder beside an adapter that holds its base, when that exists nowhere else."""
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", ADAPTER_WEIGHTS)
UNWANTED_FILES = ("*/*", "consolidated*")  # other formats of the same weights


@dataclass(frozen=True)
class Repository:
    """A folder of model files, and the name by which others can find it."""

    name: str
    folder: Path
    revision: str | None = None
    """The commit, if it is on the hub."""

    def local_files(self) -> list[Path]:
        """The weights and their config. A commit on the hub cannot change, so it has none."""
        files = [*self.folder.glob("*.safetensors"), self.folder / "config.json", self.folder / ADAPTER_CONFIG]
        return [] if self.revision else sorted(filter(Path.exists, files))

    def fingerprint(self, cache: Path) -> str:
        return self.revision or digest([remembered_digest(file, cache) for file in self.local_files()])


class Growth(NamedTuple):
    """What a run adds to a model before it trains."""

    tokens: Sequence[str] = ()
    layers: int = 0


@dataclass(frozen=True)
class Patch:
    """An adapter, or the trained weights in a checkpoint."""

    repository: Repository
    adapter_config: dict[str, Any] | None
    origin: dict[str, Any] | None = None
    """For a checkpoint: what its weights go on top of."""

    @property
    def quantized_as(self) -> dict[str, Any] | None:
        """How its base was quantized while it trained."""
        file = self.repository.folder / QUANTIZATION_FILE
        return json.loads(file.read_text()) if file.exists() else (self.origin or {}).get("quantization")

    @property
    def growth(self) -> Growth:
        """An adapter has its tokens in its tokenizer, and its layers in its base."""
        return Growth(**self.origin["growth"]) if self.origin else Growth()


@dataclass(frozen=True)
class ModelSource:
    key: str
    """The setting that named it, for messages."""
    base: Repository
    tokenizer_folder: Path
    trust_remote_code: bool
    patches: tuple[Patch, ...] = ()
    chat_template: str | None = None
    parents: tuple[str, ...] = ()
    """The runs and checkpoints that it was named by."""
    revision: str | None = None
    """The commit of what was named, if that is on the hub."""
    growth: Growth = Growth()
    """The run's own, on top of the patches."""

    @property
    def repositories(self) -> list[Repository]:
        return [self.base, *(patch.repository for patch in self.patches)]

    @property
    def last_adapter_config(self) -> dict[str, Any] | None:
        return self.patches[-1].adapter_config if self.patches else None

    def local_files(self) -> list[Path]:
        return [file for repository in self.repositories for file in repository.local_files()]

    def fingerprint(self, cache: Path) -> str:
        return digest([repository.fingerprint(cache) for repository in self.repositories])

    def fetch_weights(self) -> None:
        if self.base.revision:
            hub.download(self.key, self.base.name, "model", self.base.revision, ["*.safetensors"], UNWANTED_FILES)
        if not any(self.base.folder.glob("*.safetensors")):
            raise UserError(
                f"{self.key}: {self.base.name} has no safetensors weights, and we load no pickle. If you trust "
                "it, load it with transformers, call save_pretrained, and name that folder."
            )


@dataclass(frozen=True)
class Finder:
    key: str
    adapters_key: str
    trust_remote_code: bool
    cache: Path

    def find(self, name: str, revision: str | None, adapters: Sequence[str]) -> ModelSource:
        source = self._source(name, revision, self.key)
        for adapter in adapters:
            repository = self._repository(adapter, None, self.adapters_key)
            patch = self._patch(repository, self.adapters_key)
            if patch is None or patch.adapter_config is None:
                raise UserError(f"{self.adapters_key}: {adapter} holds no adapter. Give it as {self.key}.")
            made_on = patch.adapter_config.get("base_model_name_or_path")
            if made_on != source.base.name:
                log.warning("The adapter %s was made on %s, not on %s.", adapter, made_on, source.base.name)
            source = _with_patch(source, patch)
        return replace(source, parents=tuple(filter(_is_ours, (name, *adapters))))

    def _source(self, name: str, revision: str | None, key: str) -> ModelSource:
        repository = self._repository(name, revision, key)
        patch = self._patch(repository, key)
        if patch is not None:
            beneath = self._beneath(patch, key)
            self._check_base_is_unchanged(patch, beneath.base, key)
            return replace(_with_patch(beneath, patch), revision=repository.revision)
        if not (repository.folder / "config.json").exists():
            raise UserError(f"{key}={name} has no config.json. Name a model, an adapter, a run or a checkpoint.")
        return ModelSource(
            self.key, repository, repository.folder, self.trust_remote_code, revision=repository.revision
        )

    def _beneath(self, patch: Patch, key: str) -> ModelSource:
        key = f"{key}: the base of {patch.repository.name}"
        if origin := patch.origin:
            source = self._source(origin["name"], origin["revision"], key)
            for name, revision in origin["merged"]:
                earlier = self._patch(self._repository(name, revision, key), key)
                if earlier is None:
                    raise UserError(f"{key} includes {name}, which no longer holds an adapter or checkpoint.")
                source = _with_patch(source, earlier)
            return source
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

    def _repository(self, name: str, revision: str | None, key: str) -> Repository:
        path = Path(name)
        if path.is_dir():
            if revision:
                raise UserError(f"{key}={name} is a folder, and a revision is for the hub. Remove the revision.")
            folder = _model_of_run(RunFolder(path), key) if RunFolder(path).holds_run() else path
            return Repository(str(folder.absolute()), folder)
        if path.is_file():
            raise UserError(f"{key}={name} is a file. Name its folder.")
        if not hub.could_be_hub_id(name):
            raise UserError(f"{key}={name} is neither a folder nor a hub id.{hub.nearest_path(name)}")
        wanted = [*SMALL_FILES, *(["*.py"] if self.trust_remote_code else [])]
        folder = hub.download(key, name, "model", revision, wanted, UNWANTED_FILES)
        return Repository(name, folder, folder.name)

    def _patch(self, repository: Repository, key: str) -> Patch | None:
        folder = repository.folder
        try:
            if (folder / CHECKPOINT_MANIFEST).exists():
                origin = read_manifest(folder)["parts"]["weights"]["values"]["origin"]
                return Patch(repository, origin["adapter_config"], origin)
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
        return Patch(repository, config)


def _with_patch(source: ModelSource, patch: Patch) -> ModelSource:
    source = replace(source, patches=(*source.patches, patch))
    if patch.origin:
        return replace(source, chat_template=patch.origin["chat_template"])
    if (patch.repository.folder / "tokenizer_config.json").exists():
        return replace(source, tokenizer_folder=patch.repository.folder, chat_template=None)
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
