import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from harness.sweeps.launchers import local, spawn
from harness.sweeps.launchers.fork_server import ForkServer
from tests.support import wandb_files
from tests.support.forking import REAL_PYTHON
from tests.support.reference import assert_equal
from tests.support.runs import REPOSITORY, RunOutputs, assert_same_run, start_training, tiny, wait_until
from tests.support.sweeps import FaultInjector, list_runs, parse_table, read_statuses
from tests.support.tiny.rows import chats, write_jsonl

QUICK = ("train.max_steps=2", "data.max_examples=8", "run.dir=root")


@pytest.mark.slow
def test_the_same_command_runs_only_what_is_missing(harness, started):
    def launch(*overrides):
        started.clear()
        result = harness.attempt("-m", *QUICK, *overrides)
        return result.status, [member.name.rpartition("-")[0] for member in started]

    assert launch("method.rank=2,4") == (0, ["rank_2", "rank_4"])
    assert launch("method.rank=2,4") == (0, [])
    assert launch("method.rank=2,4", "seed=0,1") == (0, ["rank_2-seed_1", "rank_4-seed_1"])
    first = list_runs("root")[0]
    first.write_record(first.record | {"status": "interrupted"})
    actions = parse_table(harness.attempt("-m", *QUICK, "method.rank=2,4,8", "--dry-run").out, "member")
    assert [action for _, action in actions] == ["resume", "skip (finished)", "start"]
    assert launch("method.rank=2,4", "--rerun", "rank_4-*") == (0, ["rank_2", "rank_4"])
    (old,) = Path("root/replaced").iterdir()
    assert RunOutputs(old).results() == list_runs("root")[1].results()
    assert [standing.state for standing in read_statuses("root")] == ["finished"] * 4


@pytest.mark.slow
def test_one_failure_stops_no_other_and_stays_in_view(harness, started):
    overrides = ("-m", *QUICK, "method.target=q_prj,q_proj", "optimizer=sgd", "train.max_grad_norm=null")
    assert harness.attempt(*overrides).status == 1
    assert parse_table(harness.last.out, "method.target")[0][1:] == ["0", *"-" * 5, "1 failed"]
    status = harness.command("status", "root").out
    assert [row[1] for row in parse_table(status, "member")] == ["failed", "finished"]
    assert "failed: method.target: there is no 'q_prj'" in status
    harness.attempt(*overrides)
    assert [member.name.split("-")[0] for member in started] == ["target_q_prj", "target_q_proj", "target_q_prj"]
    assert harness.attempt(*overrides, "method.target=q_proj").status == 0  # a narrower grid hides nothing
    assert "1 failed" in harness.command("report", "root").out


@pytest.mark.slow
def test_a_member_of_two_arms_runs_once_and_counts_in_both(harness, models, started):
    Path("s.yaml").write_text("arms: {base: {method.rank: 8}, ranks: {method.rank: '4,8'}}")
    rows = parse_table(
        harness.command("sweep", "s.yaml", *tiny(models(), *QUICK)).out.partition("Differences")[0], "arm"
    )
    assert sorted(row[:3] for row in rows) == [["base", "8", "1"], ["ranks", "4", "1"], ["ranks", "8", "1"]]
    assert len(started) == 2


@pytest.mark.slow
def test_members_run_side_by_side_on_disjoint_gpus(harness, started, monkeypatch):
    Path("nvidia-smi").write_text('#!/bin/sh\nfor n in 0 1 2 3 4 5; do echo "GPU $n: Card"; done\n')
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3,4,5")
    common = ("-m", *QUICK, "engine.device=cuda")
    harness.attempt(*common, "seed=0,1,2", "engine.processes=2")
    assert [(member.gpus, member.beside) for member in started] == [
        (["1", "2"], []), (["3", "4"], [["1", "2"]]), (["1", "2"], []),
    ]  # fmt: skip
    harness.attempt(*common, "seed=3")
    assert started[-1].gpus == ["1", "2", "3", "4", "5"]
    assert "more than the 5 GPUs" in harness.refusal(*common, "seed=4", "engine.processes=6")


@pytest.mark.slow
def test_several_runs_share_each_gpu_and_the_emptiest_is_taken_first(harness, started, monkeypatch):
    monkeypatch.setattr(local, "list_visible_gpus", lambda: ["0", "1"])
    common = (*QUICK, "engine.device=cuda", "engine.processes=1", "cluster.runs_per_gpu=2")
    harness.attempt("-m", *common, "seed=0,1,2,3,4")
    assert [(run.gpus, len(run.beside)) for run in started] == [
        (["0"], 0), (["1"], 1), (["0"], 2), (["1"], 3), (["0"], 0),
    ]  # fmt: skip
    assert "add -m" in harness.refusal(*common)


@pytest.mark.slow
@pytest.mark.parametrize("server_dies", [False, True])
def test_runs_are_forked_from_one_process_and_equal_a_lone_run(harness, monkeypatch, server_dies):
    forked_by = []

    def fork(server, *arguments, original=ForkServer.fork):
        forked_by.append(server)
        return original(server, *arguments)

    def can_fork(server, original=ForkServer.can_fork):
        if server_dies and forked_by:
            server._process.kill()
            server._process.wait()
        return original(server)

    monkeypatch.setattr(ForkServer, "fork", fork)
    monkeypatch.setattr(ForkServer, "can_fork", can_fork)
    overrides = (*QUICK, "method.dropout=0.1")
    assert harness.attempt("-m", *overrides, "seed=0,1").status == 0
    assert forked_by == [forked_by[0]] * (1 if server_dies else 2)
    lone = harness.train(*overrides, "seed=1", "run.dir=alone", into=RunOutputs(Path("alone")))
    assert_same_run(list_runs("root")[1], lone)


def test_inputs_are_as_they_were_at_launch(harness, started, monkeypatch):
    data = write_jsonl("a.jsonl", chats(8))
    template = shutil.copy(REPOSITORY / "harness/data/chat/templates/plain.jinja", "t.jinja")
    run = local.LocalLauncher.run

    def edit_then_run(runner):
        Path(template).write_text("{{ broken")
        write_jsonl("b.jsonl", chats(9))
        run(runner)

    monkeypatch.setattr(local.LocalLauncher, "run", edit_then_run)
    harness.attempt("-m", *QUICK, f"data.path={data},{write_jsonl('b.jsonl', chats(7))}", "model.chat_template=t.jinja")
    untouched, edited = read_statuses("root")
    assert (untouched.state, edited.state) == ("finished", "failed")
    assert "b.jsonl has changed" in edited.cause


@pytest.mark.slow
@pytest.mark.parametrize(("max_parallel", "processes", "threads"), [(1, 1, None), (2, 1, "6"), (3, 2, "2")])
def test_runs_side_by_side_divide_the_cores(harness, monkeypatch, max_parallel, processes, threads):
    environments = []

    def start(environment, output):
        environments.append(environment)
        return subprocess.Popen(["true"], stdin=subprocess.PIPE, text=True)

    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    monkeypatch.setattr(spawn, "_start", start)
    monkeypatch.setattr(local, "start_fork_server", lambda *_: None)
    harness.attempt("-m", "seed=0,1", f"cluster.max_parallel={max_parallel}", f"engine.processes={processes}")
    assert [each.get("OMP_NUM_THREADS") for each in environments] == [threads] * 2 * processes


@pytest.mark.slow
def test_a_disk_that_is_too_small(harness, started, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2_500_000))
    assert "one run needs" in harness.refusal("-m", *QUICK, "method=full", "train.keep_checkpoints=9")
    assert harness.attempt("-m", *QUICK, "method=full", "seed=0,1").status == 0
    assert "the sweep may write" in harness.last.err


@pytest.mark.slow
def test_three_members_on_two_ranks_with_a_cancel_and_a_fault(harness, models, monkeypatch, tmp_path):
    faults = FaultInjector(tmp_path / "faults", monkeypatch)
    faults.hold(3)
    faults.break_rank_1(seed=1)
    monkeypatch.setenv("WANDB_SERVICE", f"3-1-unix-{tmp_path}/gone")  # as a notebook that has used W&B would
    overrides = (*QUICK, "train.max_steps=4", "train.batch_size=3")
    arguments = ("-m", *tiny(models(), *overrides, "seed=0,1,2", "engine.processes=2", "logger=wandb"))
    process = start_training(*arguments)
    faults.held(3, process=process)
    rows = parse_table(harness.command("status", "root").out, "member")
    assert [(row[1], row[3]) for row in rows] == [("running", "2/4"), ("queued", "-"), ("queued", "-")]
    assert "Another process" in harness.command("train", *arguments).err
    assert "Cancelled 3" in harness.command("cancel", "root").out
    faults.release(3)
    assert process.wait() == 128 + signal.SIGTERM
    assert [standing.state for standing in read_statuses("root")] == ["interrupted", "not started", "not started"]

    assert start_training(*arguments).wait() == 1
    assert [standing.state for standing in read_statuses("root")] == ["finished", "failed", "finished"]
    assert read_statuses("root")[1].cause == "Rank 1 failed: ValueError: planted on rank 1"
    resumed, broken, _ = list_runs("root")
    assert "planted on rank 1" in broken.log_file.read_text()
    assert [record.exit_code for record in wandb_files.read(broken.path, "exit")] == [1]
    assert_equal(
        resumed.results(), harness.train(*overrides, "run.dir=alone", into=RunOutputs(Path("alone"))).results()
    )
    assert wandb_files.history(resumed.path) == resumed.read_metrics()
    starts = [record for run in list_runs("root") for record in wandb_files.read(run.path, "run")]
    assert (len({record.run_id for record in starts}), {record.run_group for record in starts}) == (3, {"root"})
    reports = {"plots", "report_table.tex", *(f"report.{ending}" for ending in ("html", "md", "tex", "csv"))}
    assert {path.name for path in Path("root").glob("[!.]*")} == {run.path.name for run in list_runs("root")} | reports


@pytest.mark.slow
@pytest.mark.full
def test_our_own_ranks_then_torchrun(harness, models, monkeypatch, tmp_path):
    faults = FaultInjector(tmp_path / "faults", monkeypatch)
    faults.hold(2)
    overrides = ("train.max_steps=5", "train.batch_size=3", "train.save_every=1")
    process = start_training(*tiny(models(), *overrides, "engine.processes=2"))
    faults.held(2, process=process)
    process.send_signal(signal.SIGINT)
    faults.release(2)
    out, err = process.communicate()
    assert (process.returncode, out.count("engine  ddp, chosen"), "To continue" in err) == (130, 1, True)
    (run,) = map(RunOutputs, Path("runs").iterdir())

    faults.hold("save")
    process = start_training(*tiny(models(), *overrides, "engine.processes=2", f"run.dir={run.path}"))
    ranks = faults.held("save", process=process)
    process.kill()
    wait_until(lambda: not any(is_alive(rank) for rank in ranks))  # no orphan keeps the folder locked
    assert run.checkpoint_steps() == [1, 2] and list(run.checkpoint_root.glob(".unfinished*/weights*"))

    monkeypatch.delenv("FAULTS")
    store = ("--rdzv-backend=static", "--master-addr=127.0.0.1", f"--master-port={20000 + os.getpid() % 9000}")
    command = [REAL_PYTHON, "-m", "torch.distributed.run", *store, "--nproc-per-node=2", REPOSITORY / "train.py"]
    arguments = tiny(models(), *overrides, "engine=fsdp", f"run.dir={run.path}")
    out = subprocess.run([*loopback_only(), *command, *arguments], check=True, capture_output=True, text=True).stdout
    assert out.count("Done.") == 1
    assert_equal(run.results(), harness.train(*overrides).results())
    assert (
        yaml.safe_load(run.config_file.read_text())["engine"]["name"]
        == json.loads(run.record_file.read_text())["engine"]
    )


def is_alive(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def loopback_only():
    """torchrun's own store listens on every interface, so where we may, it gets a network with no other."""
    if os.geteuid() or not (shutil.which("unshare") and shutil.which("ip")):
        return []
    return ["unshare", "--net", "sh", "-c", 'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec "$@"', "sh"]
