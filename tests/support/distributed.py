"""Trains many runs in one group of ranks, since starting a process costs more than a tiny run."""

import gc
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from harness.distributed.ports import reserve_port


def train_on_ranks(cases, size=2, module=__name__, per_node=None):
    """Trains each case, which is a list of overrides, and returns what the ranks printed.

    `@stop=N` among the overrides signals the last rank during step N. Each rank runs `module`, which calls `main`.
    """
    per_node = per_node or size
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": per_node, "MASTER_ADDR": "127.0.0.1"}
    repository = Path(__file__).parents[2]
    shared["PYTHONPATH"] = f"{repository}{os.pathsep}{repository / 'scripts'}"
    listing = Path("cases.json")
    log = Path("ranks.log")
    listing.write_text(json.dumps([list(map(str, case)) for case in cases]))
    with log.open("w") as output, reserve_port() as port:
        shared["MASTER_PORT"] = port
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", module, listing],
                env=os.environ
                | {key: str(value) for key, value in (shared | {"RANK": n, "LOCAL_RANK": n % per_node}).items()},
                stdout=output,
                stderr=output,
            )
            for n in range(size)
        ]
        try:
            statuses = [process.wait(timeout=1500) for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert statuses == [0] * size, log.read_text()[-5000:]
    return log.read_text()


def main(train_one=None):
    """Runs one rank. A test may pass `train_one(ranks, settings)` to run in place of the usual training."""
    from harness.core.errors import Interrupted
    from harness.distributed.context import init_distributed
    from harness.models.heads import lm_head
    from harness.tracking.console import setup_logging
    from harness.training.callbacks import run_recorder
    from harness.training.run import train_on_rank
    from harness.training.saving import checkpoint_writer
    from harness.training.trainer import Trainer
    from tests.support.runs import compose_settings, select_by_key

    setup_logging(muted=os.environ["RANK"] != "0")
    lm_head.CPU_CHUNK_LOGITS = 2_500  # so that ranks need different numbers of chunks
    checkpoint_writer.MIN_SHARED_BYTES = 512  # so that every rank writes a share of a tiny model's checkpoints
    run_recorder.plot_metrics = lambda *_: None
    os.fsync = lambda _: None
    cases = json.loads(Path(sys.argv[1]).read_text())
    device = "cuda" if "engine.device=cuda" in cases[0] else "cpu"
    with init_distributed(device) as ranks:
        for case in cases:
            gc.collect()
            gc.freeze()  # DeepSpeed collects at every start, and would walk all that was ever imported
            stops = [int(word.removeprefix("@stop=")) for word in case if word.startswith("@")]

            def train_step(trainer, step, original=Trainer.step, stops=stops):
                if step in stops and ranks.rank == ranks.world_size - 1:
                    signal.raise_signal(signal.SIGUSR2)
                return original(trainer, step)

            settings = compose_settings(*select_by_key(word for word in case if not word.startswith("@")))
            with patch.object(Trainer, "step", train_step), suppress(Interrupted):
                (train_one or train_on_rank)(ranks, settings)


if __name__ == "__main__":
    main()
