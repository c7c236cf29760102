"""Reading W&B's offline files, which are LevelDB logs of protobuf records."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

FILE_HEADER, CHUNK_HEADER, BLOCK = 7, 7, 32768
WHOLE, LAST = 1, 4


def records(file):
    content, position, message = file.read_bytes(), FILE_HEADER, b""
    while position + CHUNK_HEADER <= len(content):
        if (room := BLOCK - position % BLOCK) < CHUNK_HEADER:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        position += CHUNK_HEADER + length
        message += content[position - length : position]
        if kind in (WHOLE, LAST) and position <= len(content):
            yield Record.FromString(message)
            message = b""


def read(run_folder, kind):
    """The records of one kind, over all of a run's starts."""
    files = sorted(run_folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns)
    return [getattr(record, kind) for file in files for record in records(file) if record.HasField(kind)]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(run_folder):
    rows = (values(record.item) for record in read(run_folder, "history"))
    return [{key: value for key, value in row.items() if not key.startswith("_")} for row in rows]


def tables(run_folder):
    """Those of the history, in its order."""
    paths = [value for row in history(run_folder) for key, value in row.items() if key.endswith("samples.path")]
    return [json.loads(next(run_folder.glob(f"wandb/offline-run-*/files/{path}")).read_text()) for path in paths]
