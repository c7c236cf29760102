"""The `model` group."""

from pathlib import Path

from pydantic import field_validator

from harness.config.base import Location, Locations, Section, absolute

PLAIN_TEMPLATE = "plain"


class ModelSettings(Section):
    incidental = frozenset({"trust_remote_code", "fast_path"})
    locating = frozenset({"name", "revision", "adapters", "chat_template"})

    name: Location
    """A hub id, a model or adapter folder, a run folder or a checkpoint."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    adapters: Locations = []
    """LoRA adapters or runs to apply, in order."""
    chat_template: str | None = None
    """A Jinja file, or `plain`. Null takes the tokenizer's own."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model."""
    fast_path: bool = True
    """False forces the plain, padded forward."""

    @field_validator("chat_template")
    @classmethod
    def _anchor_template_file(cls, template: str | None) -> str | None:
        return template if template in (None, PLAIN_TEMPLATE) else absolute(str(template))

    @property
    def template_file(self) -> Path | None:
        return Path(self.chat_template) if self.chat_template and self.chat_template != PLAIN_TEMPLATE else None
