"""Tokenizes a large source in chunks of rows, on all the cores that the process may use.

Each chunk's result stays in the cache until the whole table is written, so that an interrupted run does not start over.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from harness.core.errors import RunError
from harness.data.rows import Row
from harness.data.token_cache import TokenizedRow, decode_rows, encode_rows
from harness.data.tokenization.counts import RecordCounts, RowCounts
from harness.data.tokenization.job import TokenizationJob
from harness.data.tokenization.record_tokenizer import RecordTokenizer
from harness.storage.cache import get_checksum_path, is_cached, write_cache_entry

log = logging.getLogger(__name__)

CHUNK_ROWS = 1000
CHUNK_CHARACTERS = 2**21
MAX_PROCESSES = 32
"""The one process that reads the rows and writes the table cannot keep more of them busy."""
COUNTS = TypeAdapter(tuple[RowCounts, RecordCounts])

MakeJob = Callable[[], TokenizationJob[RecordTokenizer]]
PendingResult = Callable[[], bytes]
"""Waits for a chunk's result, and returns it."""


class RowChunk(NamedTuple):
    """Consecutive rows of a source."""

    first: int
    """The number of the first row in the source, counted from 1."""
    rows: list[Row]


class ChunkedJob:
    """Gives the entries and the report that one `TokenizationJob` would. `table` is the file that they are for."""

    def __init__(self, make_job: MakeJob, table: Path, cache: Path) -> None:
        self._make_job = make_job
        self._table = table
        self._cache = cache
        self._parts: list[Path] = []
        self.job = make_job()
        """It reads the rows, and receives the counts of all chunks."""

    def tokenize_source(self) -> Iterator[TokenizedRow]:
        chunks = _cut_into_chunks(self.job.read_rows())
        first = list(islice(chunks, max(2, count_usable_cores())))
        if len(first) < 2:
            yield from self.job.tokenize_rows(row for chunk in first for row in chunk.rows)
        else:
            for result in self._tokenize_chunks(chain(first, chunks), min(len(first), count_usable_cores())):
                entries, counts = decode_rows(result)
                row_counts, record_counts = COUNTS.validate_json(counts)
                self.job.counts.add(row_counts)
                self.job.row_tokenizer.counts.add(record_counts)
                yield from entries
        self.job.check_outcome()

    def remove_parts(self) -> None:
        """Deletes the results of the chunks."""
        for part in self._parts:
            part.unlink(missing_ok=True)
            get_checksum_path(part).unlink(missing_ok=True)

    def _tokenize_chunks(self, chunks: Iterable[RowChunk], processes: int) -> Iterator[bytes]:
        """Yields the results in order. It reads only so far ahead that no process waits."""
        pending: deque[PendingResult] = deque()
        with _start_processes(self._make_job, processes) as submit:
            for chunk in chunks:
                pending.append(self._find_or_submit(chunk, submit))
                if len(pending) > 2 * processes:
                    yield pending.popleft()()
            while pending:
                yield pending.popleft()()

    def _find_or_submit(self, chunk: RowChunk, submit: Callable[[RowChunk], PendingResult]) -> PendingResult:
        part = self._table.with_suffix(f".{chunk.first}.part")
        self._parts.append(part)
        with suppress(OSError):  # without locks, another job may have finished and deleted it
            if is_cached(part, self._cache):
                stored = part.read_bytes()
                if chunk.first == 1:
                    log.info("Tokenizing %s continues where an earlier run stopped.", self.job.resolved.name)
                return lambda: stored
        return partial(_store, part, submit(chunk))


def count_usable_cores() -> int:
    """Returns 1 where this process cannot fork safely. A new interpreter would need seconds for its imports."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), MAX_PROCESSES)


def _cut_into_chunks(rows: Iterable[Row]) -> Iterator[RowChunk]:
    chunk = RowChunk(1, [])
    characters = 0
    for row in rows:
        chunk.rows.append(row)
        characters += len(str(row.content))
        if len(chunk.rows) >= CHUNK_ROWS or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk = RowChunk(chunk.first + len(chunk.rows), [])
            characters = 0
    if chunk.rows:
        yield chunk


def _store(part: Path, wait: PendingResult) -> bytes:
    result = wait()
    with write_cache_entry(part) as temp:
        temp.write_bytes(result)
    return result


def _tokenize_chunk(make_job: MakeJob, chunk: RowChunk) -> bytes:
    job = make_job()
    entries = list(job.tokenize_rows(chunk.rows, chunk.first))
    return encode_rows(entries, COUNTS.dump_json((job.counts, job.row_tokenizer.counts)))


@contextmanager
def _start_processes(make_job: MakeJob, count: int) -> Iterator[Callable[[RowChunk], PendingResult]]:
    """Yields the function that submits a chunk. With one core, this process tokenizes it when it is waited for."""
    if count == 1:
        yield lambda chunk: partial(_tokenize_chunk, make_job, chunk)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _prepare_worker, (make_job,))
    try:
        yield lambda chunk: pool.submit(_tokenize_in_worker, chunk).result
    except BrokenProcessPool:
        raise RunError("A tokenizing process was killed, perhaps for lack of memory. Run again to continue.") from None
    finally:
        pool.shutdown(cancel_futures=True)


_make_worker_job: MakeJob
"""A worker inherits it when it is forked, since a renderer cannot be sent to another process."""


def _prepare_worker(make_job: MakeJob) -> None:
    global _make_worker_job
    _make_worker_job = make_job
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Ends a worker whose parent was killed. It has inherited the parent's locks, and would hold them for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _tokenize_in_worker(chunk: RowChunk) -> bytes:
    return _tokenize_chunk(_make_worker_job, chunk)
