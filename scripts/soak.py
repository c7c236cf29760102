#!/usr/bin/env python3
"""Kills runs at random moments, also during saves, and checks that each ends bit for bit like an uninterrupted one.

Sometimes the latest checkpoint is truncated as well, or two processes are given the same run folder at once.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.process import BaseProcess
from pathlib import Path

from harness.cli.main import main as harness
from harness.distributed.ports import reserve_port
from harness.storage.run_folder import RunFolder

SHAPE = "{hidden_size:64,intermediate_size:64,num_hidden_layers:2,num_attention_heads:2,attention_dropout:0.1}"
COMMON = "logger=none engine.device=cpu train.precision=fp32 train.batch_size=3 optimizer.lr=0.003 data.max_length=160"
SCHEDULE = "train.max_steps=10 train.save_every=1 train.eval_every=5 schedule.warmup=2 data.max_examples=14"
SAMPLING = "stage.max_new_tokens=4 stage.group_size=2 stage.rewards=[{name:regex,pattern:'[a-z]'}]"
GAME = f"{Path(__file__).parents[1]}/examples/agents/guess_the_number.py:GuessTheNumber"
CASES = [  # the number of ranks, and the overrides
    (1, "stage=sft method=lora method.dropout=0.1"),
    (2, "stage=dpo method=full engine=fsdp"),
    (1, "stage=kto method=galore method.rank=4 method.update_interval=3"),
    (2, "stage=rm method=badam method.switch_interval=3 method.order=random engine=ddp"),
    (1, "stage=ppo method=dora stage.max_new_tokens=4 stage.epochs=2"),
    (2, "stage=sft method=lora engine=zero3"),
    (1, "stage=grpo method=qlora stage.max_new_tokens=4 stage.group_size=2 stage.beta=0.1"),
    (2, "stage=distill method=freeze method.layers=1 stage.top_k=4 engine=fsdp"),
    (1, "stage=distill method=lora stage.on_policy=0.5 stage.max_new_tokens=4"),
    (2, "stage=pt method=full stage.stream_length=400 stage.chunk_length=64 engine=zero2"),
    (1, "stage=pt method=continual_backprop method.rate=0.02 method.maturity=2 method.replace_interval=8"),
    (2, "stage=sft method=unfreeze method.step=5 optimizer=adafactor engine=ddp"),
    (1, f"stage=dapo method=lora {SAMPLING} stage.mini_batches=2 stage.mask_truncated=false stage.max_refills=1"),
    (1, f"stage=rloo method=vera {SAMPLING} stage.environment={GAME} stage.max_turns=2 train.batch_size=2"),
    (1, "stage=sft method=adalora"),
    (1, "stage=embed method=full optimizer=schedule_free_adamw"),
]
TIMEOUT_SECONDS = 300
PROCESSES = multiprocessing.get_context("forkserver")


def _run_rank(arguments: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(harness(["train", *arguments]))


@dataclass
class Job:
    """One training command on one run folder, which can be started many times."""

    ranks: int
    arguments: list[str]
    run: RunFolder
    ports: ExitStack = field(default_factory=ExitStack)

    def start(self) -> list[BaseProcess]:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.ports.enter_context(reserve_port()))}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.ranks))
        processes: list[BaseProcess] = []
        for rank in map(str, range(self.ranks)):
            environment = shared | {"RANK": rank, "LOCAL_RANK": rank} if self.ranks > 1 else {}
            arguments = [*self.arguments, f"run.dir={self.run.path}"]
            processes.append(PROCESSES.Process(target=_run_rank, args=(arguments, environment, self.log), daemon=True))
            processes[-1].start()
        return processes

    def finish(self, processes: list[BaseProcess], allowed: tuple[int, ...] = (0,)) -> None:
        for process in processes:
            process.join(TIMEOUT_SECONDS)
            if process.exitcode not in allowed:
                sys.exit(f"{' '.join(self.arguments)} ended with {process.exitcode}:\n{self.log.read_text()[-3000:]}")
        self.ports.close()

    @property
    def log(self) -> Path:
        return self.run.path.with_suffix(".log")

    def list_partial_saves(self) -> set[Path]:
        return {path for folder in (self.run.path, self.run.checkpoint_root) for path in folder.glob(".unfinished*")}

    def read_results(self) -> tuple[list[dict[str, float]], dict[str, bytes]]:
        lines = [{key: line[key] for key in line if not key.startswith("perf/")} for line in self.run.read_metrics()]
        return lines, {file.name: file.read_bytes() for file in self.run.model.glob("*.safetensors")}


def kill_until_finished(job: Job, seconds: float, generator: random.Random, events: Counter[str]) -> None:
    for attempt in count():
        processes = job.start()
        earlier = job.list_partial_saves()
        time.sleep(generator.uniform(0, seconds * (0.7 + 0.05 * attempt)))
        waits_for_a_save = generator.random() < 0.5
        while waits_for_a_save and processes[0].is_alive() and job.list_partial_saves() <= earlier:
            time.sleep(0.0005)
        if not all(process.is_alive() for process in processes):
            job.finish(processes)
            return
        for process in processes:
            process.kill()
        job.finish(processes, (0, 1, -9))  # a rank may notice that the other has gone
        events.update({"kills": 1, "of them during a save": bool(job.list_partial_saves() - earlier)})
        if len(steps := job.run.checkpoint_steps()) > 1 and generator.random() < 0.2:
            file = generator.choice(sorted(path for path in job.run.checkpoint(steps[-1]).iterdir() if path.is_file()))
            os.truncate(file, generator.randrange(file.stat().st_size + 1) // 2)
            events["checkpoints truncated"] += 1
        if generator.random() < 0.08:
            events["folders given to two at once"] += 1
            job.finish([*job.start(), *job.start()], (0, 2))
            return


def soak(folder: Path, cases: list[tuple[int, str]], kills: int, seed: int) -> Counter[str]:
    common = f"{COMMON} data.cache_dir={folder}/cache"
    from_scratch = f"model.name=scratch:llama model.tokenizer=byte model.config={SHAPE} method=full train.max_steps=1"
    base = Job(1, f"{common} {from_scratch}".split(), RunFolder(folder / "base"))
    base.finish(base.start())
    generator = random.Random(seed)
    events: Counter[str] = Counter()
    for number, (ranks, case) in enumerate(cases, start=1):
        arguments = f"{common} {SCHEDULE} model.name={base.run.path} {case}".split()
        uninterrupted = Job(ranks, arguments, RunFolder(folder / f"uninterrupted-{number}"))
        started = time.monotonic()
        uninterrupted.finish(uninterrupted.start())
        seconds = time.monotonic() - started
        while events["kills"] < kills * number / len(cases):
            job = Job(ranks, arguments, RunFolder(folder / f"killed-{events['runs']}"))
            kill_until_finished(job, seconds, generator, events)
            is_finished = job.run.read_record()["status"] == "finished" and not job.list_partial_saves()
            if not is_finished or job.read_results() != uninterrupted.read_results():
                sys.exit(f"{case} did not end like an uninterrupted run:\n{job.log.read_text()[-3000:]}")
            events["runs"] += 1
        print(f"{case}, on {ranks}: same as uninterrupted. {events['kills']} kills so far.", flush=True)
    return events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="their indices, from 0")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs, which stays")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", WANDB_MODE="offline")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    PROCESSES.set_forkserver_preload(["soak_preload"])
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).absolute()
        folder.mkdir(exist_ok=True)
        events = soak(folder, [CASES[index] for index in options.cases], options.kills, options.seed)
    print(", ".join(f"{number} {name}" for name, number in events.items()))


if __name__ == "__main__":
    main()
