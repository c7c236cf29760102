"""Named tensors in safetensors files, written and read a few at a time."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 2 * 2**30


def write_shards(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """Writes tensors to numbered files, and returns each tensor's file name.

    Only one shard is in memory at a time.
    """
    files: dict[str, str] = {}
    for number, shard in enumerate(_split_into_shards(tensors, SHARD_BYTES), start=1):
        file = f"{stem}-{number:05}.safetensors"
        save_tensors(shard, folder / file)
        files |= dict.fromkeys(shard, file)
        shard.clear()
    return files


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    """Writes one safetensors file. A failure is raised as `OSError`."""
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def _split_into_shards(tensors: Iterable[tuple[str, Tensor]], limit: float) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        shard[name] = tensor.detach().cpu().contiguous()
        size += tensor.nbytes
        if size >= limit:
            yield shard
            shard = {}
            size = 0
    if shard:
        yield shard


class StoredState(Mapping[str, Any]):
    """The state of one checkpoint part: JSON values, and tensors that are read on demand.

    Only the part that wrote a value knows its type.
    """

    def __init__(self, values: Mapping[str, object], files: Iterable[Path]) -> None:
        self._values = values
        handles = [safe_open(file, framework="pt") for file in files]
        self._handles = {name: handle for handle in handles for name in handle.keys()}  # noqa: SIM118

    def __getitem__(self, key: str) -> Any:
        return self._handles[key].get_tensor(key) if key in self._handles else self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._values, *self._handles])

    def __len__(self) -> int:
        return len(self._values) + len(self._handles)
