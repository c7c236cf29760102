"""Reads the YAML files that users write."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.core.errors import UserError

MAX_BYTES = 2**20
MAX_VALUES = 100_000
UNREADABLE = (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException, RecursionError, AssertionError)


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's source of config files, which also reads those that open with a byte-order mark.

    Hydra's own takes the mark for text, and so misses a `# @package` line behind it. Its registry accepts a second
    class for the `file` scheme only under the same name.
    """

    loaded: ClassVar[set[Path]] = set()
    """Every file that this process has composed."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        if not file.exists():
            raise ConfigLoadError(f"Config not found: {file}")
        self.loaded.add(file)
        content = file.read_bytes()
        text = content.decode(json.detect_encoding(content))  # YAML tells its encodings apart as JSON does
        with file.open("rb") as stream:
            config = OmegaConf.load(stream)
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, self._get_header_dict(text))


def read_mapping(path: Path) -> dict[Any, Any]:
    """Reads a mapping as Hydra does: `1e-4` is a number, and a key may occur only once. Nothing is interpolated."""
    check_size(path)
    try:
        with path.open("rb") as stream:  # YAML itself says how bytes are decoded
            values = OmegaConf.to_container(OmegaConf.load(stream))
    except UNREADABLE as error:
        raise UserError(f"{path} is not a YAML mapping in UTF-8: {' '.join(str(error).split())[:400]}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a YAML mapping, but a list. Write KEY: VALUE lines.")
    return values


def check_size(path: Path) -> None:
    """Rejects a file that is too large, counting what its aliases expand to. Its reader reports other faults."""
    with suppress(*UNREADABLE):
        if path.stat().st_size > MAX_BYTES or _count(yaml.compose(path.read_bytes()), {}) > MAX_VALUES:
            raise UserError(f"{path} holds over {MAX_BYTES >> 20} MiB or {MAX_VALUES:,} values. Is it a data file?")


def _count(node: yaml.Node | None, counted: dict[int, int]) -> int:
    if isinstance(node, yaml.CollectionNode) and id(node) not in counted:
        children = [each for pair in node.value for each in pair] if isinstance(node, yaml.MappingNode) else node.value
        counted[id(node)] = 1 + sum(_count(child, counted) for child in children)
    return counted.get(id(node), 1)
