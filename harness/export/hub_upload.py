"""Uploads an export to the Hugging Face Hub. The client's own login is used, and no token is stored."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors
from huggingface_hub.utils import validate_repo_id

from harness.core.errors import RunError, UserError, first_line
from harness.inference.trained_model import TrainedModel
from harness.models.io.results.history import strip_folders
from harness.models.io.sources import ADAPTER_CONFIG, CUSTOM_ADAPTER_CONFIG

REPLACED_FILES = ["*.safetensors", "*.safetensors.index.json", "config.json", ADAPTER_CONFIG, CUSTOM_ADAPTER_CONFIG]
"""Left over from an earlier upload, these would make a loader mix two models."""


class HubUpload:
    """One upload to a model repository."""

    def __init__(self, repository: str, *, is_public: bool) -> None:
        try:
            validate_repo_id(repository)
        except errors.HFValidationError:
            raise UserError(f"--push {repository} is not the name of a repository. Write USER/NAME.") from None
        self._is_public = is_public
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
        self.repository = repository

    def check(self, trained: TrainedModel, *, merge: bool) -> None:
        """Finds what would stop the upload, before the export is made."""
        source = trained.source
        is_adapter = bool(source.deltas) and source.deltas[-1].is_adapter and not merge
        if is_adapter and (not source.base.revision or len(source.deltas) > 1 or source.is_expanded):
            raise UserError("This adapter's base model is not on the Hub, so nobody could load it there. Add --merge.")
        with self._explain_errors():
            user = self._api.whoami()["name"]
            self.repository = self.repository if "/" in self.repository else f"{user}/{self.repository}"
            exists = self._api.repo_exists(self.repository)
            is_private = self._api.repo_info(self.repository).private if exists else not self._is_public
        if not is_private and not self._is_public:
            raise UserError(f"{self.repository} exists, and is public. Add --public, or name another repository.")
        if is_private and self._is_public:
            raise UserError(f"{self.repository} exists, and is private. Remove --public, or change that on the Hub.")

    def upload(self, folder: Path) -> str:
        """Adds one commit with the folder's files, and returns the repository's address."""
        for file in folder.rglob("*config.json"):
            _remove_local_paths(file)
        with self._explain_errors():
            url = self._api.create_repo(self.repository, private=not self._is_public, exist_ok=True)
            self._api.upload_folder(
                repo_id=self.repository,
                folder_path=folder,
                commit_message="Upload a model trained with tuneharness",
                delete_patterns=REPLACED_FILES,
            )
        return str(url)

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client lets errors from its HTTP library and from Xet through
            status = getattr(getattr(error, "response", None), "status_code", None)
            if isinstance(error, errors.LocalTokenNotFoundError) or status in (401, 403):
                fix = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there."
                raise UserError(f"The Hub does not let you write to {self.repository}. {fix}") from None
            raise RunError(f"The upload to {self.repository} failed: {first_line(error)[:300]}") from None


def _remove_local_paths(file: Path) -> None:
    """A tokenizer's config, for example, keeps the paths of the files that it was once loaded from."""

    def clean(values: dict[str, object]) -> dict[str, object]:
        paths = {key: value for key, value in values.items() if isinstance(value, str) and value.count("/") > 1}
        return values | {
            key: strip_folders(value) for key, value in paths.items() if key.endswith(("path", "file", "dir"))
        }

    content = file.read_bytes()
    if (cleaned := json.loads(content, object_hook=clean)) != json.loads(content):
        file.write_text(json.dumps(cleaned, indent=2) + "\n", encoding="utf-8")
