"""A script that runs a server, and ends it and all its children when told to or when its own parent has gone.

Its arguments are the parent's process id, a folder to delete if the parent is killed, and the server's command.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

POLL_SECONDS = 0.2


def is_alive(process_id: int) -> bool:
    try:
        os.kill(process_id, 0)
    except OSError:
        return False
    return True


def main(parent: int, folder: str, command: list[str]) -> int:
    # SLURM signals every process of a job. The server inherits this mask, so it lives until the run has saved.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2))
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    is_orphan = False
    while server.poll() is None and not is_orphan:
        if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            is_orphan = not sys.stdin.buffer.read(1)
            break
        is_orphan = not is_alive(parent)  # a child that it forked may keep the pipe open
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    status = server.wait()
    if is_orphan:
        shutil.rmtree(folder, ignore_errors=True)
    return status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
