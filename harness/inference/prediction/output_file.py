"""The file of predictions. It gets its name only once it is complete, and until then it can be continued."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import UserError
from harness.storage.atomic import file_lock, wrap_write_errors, write_text


@dataclass(frozen=True)
class PredictionFile:
    """The output of one job. `job` is a hash of all that decides its content."""

    path: Path
    job: str

    @property
    def _partial(self) -> Path:
        return self.path.with_name(f"{self.path.name}.partial")

    @property
    def _progress(self) -> Path:
        """It has the job, and how many rows and bytes are known to be written."""
        return self.path.with_name(f".{self.path.name}.progress")

    @contextmanager
    def open(self) -> Iterator[int]:
        """Keeps other commands from writing it, and yields how many of the input's rows are done."""
        if self.path.exists():
            raise UserError(f"{self.path} exists. Name another file, or delete it.")
        with ExitStack() as stack:
            try:
                stack.enter_context(file_lock(self._partial, wait=False))
            except BlockingIOError:
                raise UserError(f"Another command is writing {self.path}. Wait for it, or name another file.") from None
            yield self._drop_unfinished_rows()

    def _drop_unfinished_rows(self) -> int:
        done = {"job": self.job, "rows": 0, "bytes": 0}
        if self._partial.stat().st_size:
            done = json.loads(self._progress.read_bytes()) if self._progress.exists() else {}
            if done.get("job") != self.job or self._partial.stat().st_size < int(str(done["bytes"])):
                raise UserError(f"{self._partial} is from another model, file or options. Delete it, or use those.")
        write_text(self._progress, json.dumps(done))
        with wrap_write_errors(self._partial), self._partial.open("ab") as file:
            file.truncate(int(str(done["bytes"])))
        return int(str(done["rows"]))

    def append(self, lines: Iterable[Mapping[str, object]], rows_done: int) -> None:
        with wrap_write_errors(self._partial), self._partial.open("ab") as file:
            file.writelines(f"{to_json(line)}\n".encode(errors="backslashreplace") for line in lines)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        write_text(self._progress, json.dumps({"job": self.job, "rows": rows_done, "bytes": size}))

    def finish(self) -> None:
        with wrap_write_errors(self.path):
            self._partial.rename(self.path)
            self._progress.unlink()


def to_json(row: Mapping[str, object]) -> str:
    """A date becomes text. Bytes, such as those of an image in a Parquet file, are left out."""
    return json.dumps(row, ensure_ascii=False, default=lambda value: None if isinstance(value, bytes) else str(value))
