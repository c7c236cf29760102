"""YAML files that users write."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.errors import UserError

MOST_BYTES, MOST_VALUES = 2**20, 100_000
UNREADABLE = (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException, RecursionError, AssertionError)


def read_mapping(path: Path) -> dict[Any, Any]:
    """As Hydra reads one: `1e-4` is a number, and a key may stand only once. Nothing is interpolated."""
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
    """A few lines of aliases can stand for billions of values. Whoever reads the file reports its other faults."""
    with suppress(*UNREADABLE):
        if path.stat().st_size > MOST_BYTES or _count(yaml.compose(path.read_bytes()), {}) > MOST_VALUES:
            raise UserError(f"{path} holds over {MOST_BYTES >> 20} MiB or {MOST_VALUES:,} values. Is it a data file?")


def _count(node: Any, counted: dict[int, int]) -> int:
    if isinstance(node, yaml.CollectionNode) and id(node) not in counted:
        children = [each for pair in node.value for each in pair] if isinstance(node, yaml.MappingNode) else node.value
        counted[id(node)] = 1 + sum(_count(child, counted) for child in children)
    return counted.get(id(node), 1)
