"""Sweeps on a real SLURM cluster of two nodes without accounting, which these tests start."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import yaml

from harness.core.settings.override_text import quote
from harness.sweeps import polling
from harness.sweeps.launchers.local import LaunchRequest
from tests.support import plugins, wandb_files
from tests.support.reference import assert_equal
from tests.support.runs import REPOSITORY, RunOutputs, start_training, tiny, wait_until
from tests.support.sweeps import FaultInjector, list_runs, parse_table, read_statuses

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
TWO_NODES = ("cluster=slurm", "cluster.nodes=2", "cluster.gpus_per_node=0")
SMALL = ("train.batch_size=3", "data.max_examples=9", "optimizer.lr=0.001", "optimizer.eps=0.001")


@pytest.fixture(scope="module")
def cluster_folder():
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("needs root, and: apt-get install --no-install-recommends slurmctld slurmd slurm-client munge")
    script = REPOSITORY / "scripts" / "local_slurm.sh"
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # short, since sockets live in it
        environment = os.environ | {"LOCAL_SLURM_PORT": str(10_000 + 3 * (os.getpid() % 1500))}
        subprocess.run([script, "start", folder], check=True, env=environment, stdout=subprocess.DEVNULL)
        yield Path(folder)
        subprocess.run([script, "stop", folder], check=True)


@pytest.fixture(autouse=True)
def cluster(cluster_folder, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(cluster_folder / "slurm.conf"))
    monkeypatch.setattr(polling, "WAIT_SECONDS", 0.1)
    yield
    slurm("scancel", "--partition=debug")


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def read_job(status):
    """Returns the fields of the run's job, as SLURM understood the request."""
    text = slurm("scontrol", "show", "job", status.entry.job)
    return dict(re.findall(r"([\w/:]+)=(\S*)", text)) | {"text": text}


def wait_until_idle(root):
    def is_idle():
        time.sleep(0.3)
        return not any(status.state in ("queued", "running") for status in read_statuses(root))

    wait_until(is_idle, seconds=900)
    return read_statuses(root)


def test_usr2_a_requeue_and_sigkill_each_end_in_the_uninterrupted_run(harness, monkeypatch, tmp_path):
    faults = FaultInjector(tmp_path / "faults", monkeypatch)
    faults.hold(2, 3, 4, 8)
    root = tmp_path / """it's a "root" $(touch planted)"""
    overrides = (*SMALL, "train.max_steps=9", "train.save_every=6", "stage=dpo")
    command = (*overrides, *TWO_NODES, "engine=fsdp", "logger=wandb", f"run.dir={quote(str(root))}")
    assert harness.attempt(*command).status == 0
    (run,) = list_runs(root)
    job = read_statuses(root)[0].entry.job

    faults.held(2)
    assert "0 of 1 runs to launch" in harness.attempt(*command).out  # never doubled
    slurm("scancel", "--signal=USR2", job)
    time.sleep(2)  # for the signal to arrive
    faults.release(2)

    os.kill(faults.held(3)[1], signal.SIGTERM)  # to one rank alone
    assert run.checkpoint_steps() == [2] and read_job(read_statuses(root)[0])["Restarts"] == "1"
    faults.release(3)

    faults.held(4)
    assert run.checkpoint_steps() == [2, 3] and read_job(read_statuses(root)[0])["Restarts"] == "2"
    slurm("scontrol", "requeue", job)
    time.sleep(1)
    faults.release(4)

    os.kill(faults.held(8)[1], signal.SIGKILL)
    (status,) = wait_until_idle(root)
    assert (status.state, read_job(status)["Restarts"], run.checkpoint_steps()[-1]) == ("failed", "3", 6)
    faults.release(8)
    assert harness.attempt(*command, "cluster.wait=true").status == 0

    assert run.column("step") == list(range(10))
    assert_equal(run.results(), harness.train(*overrides).results())
    assert {record.run_id for record in wandb_files.read(run.path, "run")} == {run.record["id"]}
    steps = [line["step"] for line in wandb_files.history(run.path)]
    assert steps == sorted(set(steps)) and steps[-1] == 9
    assert run.record["hardware"]["ranks"] == 2 and not list(tmp_path.rglob("planted"))


def test_a_comparisons_jobs_submit_its_later_waves(harness, models):
    job = (*SMALL, "train.max_steps=1", "cluster=slurm", "cluster.gpus_per_node=0", "run.dir=root", "seed=0")
    assert harness.command("compare", "--max-values", "3", "--no-untuned", *tiny(models(), *job)).status == 0
    assert [status.entry.role for status in read_statuses("root")] == ["tuning"] * 3
    wait_until(lambda: time.sleep(0.5) or not slurm("squeue", "--noheader"), seconds=900)
    *tuning, final = read_statuses("root")
    assert (len(tuning), final.entry.role, final.state) == (3, "final", "finished")
    *tried, chosen = list_runs("root")
    best = min(tried, key=lambda run: run.record["metrics"]["eval/loss"])
    assert chosen.read_config()["optimizer"]["lr"] == best.read_config()["optimizer"]["lr"]


@pytest.mark.full
def test_a_fault_on_rank_1_fails_one_run_everywhere_and_later_edits_change_nothing(harness, monkeypatch, tmp_path):
    FaultInjector(tmp_path / "faults", monkeypatch).break_rank_1(seed=1)
    for name, value in {"JOB_ID": "999", "NTASKS": "7", "PROCID": "3", "MEM_PER_CPU": "999999"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)  # as when submitting from inside another job
    preset = Path("mine/method/own.yaml")
    preset.parent.mkdir(parents=True)
    preset.write_text("name: lora\nrank: 3\n")
    text = """a "b" 'c' $(touch planted) `d`"""
    result = harness.attempt(
        "-m", "--config-dir", "mine", "method=own", *SMALL, *TWO_NODES, "seed=0,1,2", "train.max_steps=3",
        "run.dir=root", "logger=wandb", f"logger.tags=[{quote(text)}]",
        f"cluster.sbatch.comment={quote(text)}", "cluster.sbatch.hold=true",
    )  # fmt: skip
    assert result.status == 0, result.err
    assert {row[1] for row in parse_table(harness.command("status", "root").out, "member")} == {"queued (JobHeldUser)"}
    preset.write_text("name: lora\nrank: 5\n")
    Path("harness").mkdir()  # a checkout where the jobs start, whose code has been broken since
    Path("harness/__init__.py").write_text("raise SystemExit('the edited code ran')")
    slurm("scontrol", "release", read_statuses("root")[0].entry.job.partition("_")[0])

    ended = wait_until_idle("root")  # all three share the two nodes, each on its own port
    wait_until(lambda: not slurm("squeue", "--noheader"))
    assert [status.state for status in ended] == ["finished", "failed", "finished"]
    assert [read_job(status)["JobState"] for status in ended] == ["COMPLETED", "FAILED", "COMPLETED"]
    exits = [[record.exit_code for record in wandb_files.read(run.path, "exit")] for run in list_runs("root")]
    assert exits == [[0], [1], [0]]
    assert "failed: Rank 1 failed: ValueError: planted on rank 1\n  log: " in harness.command("status", "root").out
    config = yaml.safe_load(list_runs("root")[0].config_file.read_text())
    assert (config["method"]["rank"], config["logger"]["tags"]) == (3, [text])
    assert f"Comment={text}" in read_job(ended[0])["text"] and not list(tmp_path.rglob("planted"))


@pytest.mark.full
def test_a_plugin_reaches_its_job_as_it_was_at_submission(harness, tmp_path):
    mine = plugins.write_example()
    job = (*SMALL, "--config-dir", mine, "method=norms", "stage=focal", "train.max_steps=2")
    alone = harness.train(*job)
    assert harness.attempt(*job, *TWO_NODES, "cluster.sbatch.hold=true", f"run.dir={tmp_path / 'root'}").status == 0
    shutil.rmtree(mine)
    slurm("scontrol", "release", read_statuses(tmp_path / "root")[0].entry.job)
    assert [status.state for status in wait_until_idle(tmp_path / "root")] == ["finished"]
    (run,) = list_runs(tmp_path / "root")
    assert_equal((run.results(), run.weights()), (alone.results(), alone.weights()))
    assert run.record["plugins"] == alone.record["plugins"]


def test_arrays_are_split_each_run_has_its_own_resources_and_cancel_spares_others(harness):
    held = ("-m", "cluster=slurm", "cluster.sbatch.hold=true", "cluster.max_array_size=5", "cluster.max_parallel=2")
    assert harness.attempt(*held, "cluster.nodes=1,2", "seed=range(12)", "run.dir=root").status == 0
    assert harness.attempt(*held, "run.dir=other").status == 0
    queued = read_statuses("root")
    arrays = [status.entry.job.partition("_")[0] for status in queued]
    assert [arrays.count(array) for array in dict.fromkeys(arrays)] == [5, 5, 2] * 2
    nodes = slurm("squeue", "--noheader", "--array", "--format=%i %D").splitlines()
    assert {f"{each.entry.job} {each.entry.values['cluster.nodes']}" for each in queued} < set(nodes)
    assert read_job(queued[5])["Dependency"].startswith(f"afterany:{arrays[0]}_*")
    assert read_job(queued[5])["ArrayTaskThrottle"] == "2"

    assert "Cancelled 24" in harness.command("cancel", "root").out
    assert {status.state for status in read_statuses("root")} == {"not started"}
    assert [status.state for status in read_statuses("other")] == ["queued"]
    assert "24 of 24" in harness.attempt(*held, "cluster.nodes=1,2", "seed=range(12)", "run.dir=root").out


@pytest.mark.cold_start
def test_two_launches_at_once_queue_each_run_once(models):
    arguments = tiny(models(), "cluster=slurm", "cluster.sbatch.hold=true", "seed=range(40)", "run.dir=root")
    launches = [start_training("-m", *arguments) for _ in range(2)]
    assert [launch.wait() for launch in launches] == [0, 0]
    assert len(slurm("squeue", "--noheader", "--array", "--states=pending").splitlines()) == 40


def test_a_launch_that_is_killed_or_rejected_doubles_and_loses_nothing(harness, monkeypatch):
    held = ("-m", "cluster=slurm", "cluster.sbatch.hold=true", "cluster.max_array_size=2", "run.dir=root")

    def die_at_the_second_array(member, job, mark_launched=LaunchRequest.mark_launched):
        if member.settings.seed == 2:
            raise KeyboardInterrupt
        mark_launched(member, job)

    with monkeypatch.context() as patch:
        patch.setattr(LaunchRequest, "mark_launched", die_at_the_second_array)
        assert harness.attempt(*held, "seed=range(6)").status == 130
    harness.attempt(*held, "seed=range(6)")
    queued = slurm("squeue", "--noheader", "--array", "--states=pending", "--format=%i").split()
    assert sorted(queued) == sorted(status.entry.job for status in read_statuses("root"))

    harness.command("cancel", "root")
    run = harness.train("train.max_steps=1", into=list_runs("root")[0])
    assert "SLURM refused" in harness.refusal(*held, "seed=0", "--rerun", "*", "cluster.partition=typo")
    assert run.record["status"] == "finished"

    wrapper = Path("site/sbatch").absolute()  # which says nothing of the job that it has queued
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\n{shutil.which("sbatch")} "$@" >/dev/null\n')
    wrapper.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(wrapper.parent), prepend=os.pathsep)
        result = harness.attempt(*held, "seed=1,2")
    assert result.status == 1 and "sbatch" in result.err
    harness.attempt(*held, "seed=1,2")
    assert len(slurm("squeue", "--noheader", "--array", "--states=pending").splitlines()) == 2


def test_the_script_for_two_nodes_of_eight_gpus(harness, monkeypatch):
    """The test cluster has no such nodes, so SLURM refuses it. A request that fits is then read back."""
    site = ("cluster=example_site", "cluster.nodes=2", "cluster.srun={container-image:a b.sqsh}")
    assert "SLURM refused the job" in harness.refusal(*site, "run.dir=large")
    (script,) = Path("large/.sweep/jobs").glob(".submission_file_*.sh")
    lines = script.read_text().splitlines()
    (srun,) = (line for line in lines if line.startswith("srun "))
    options = {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}
    assert {option for option in options if not option.startswith(("job-name=", "output="))} == {
        "nodes=2", "ntasks-per-node=8", "gpus-per-node=h100:8", "cpus-per-task=8", "mem=921600M", "partition=gpu",
        "account=my-lab", "time=480", "signal=USR2@300", "requeue", "open-mode=append", "mail-type=FAIL",
    }  # fmt: skip
    documented = set(re.findall(r"--([a-z-]+)", slurm("sbatch", "--help"))) | {"open-mode"}  # only in its manual
    assert {option.partition("=")[0] for option in options} <= documented
    assert "module load cuda" in lines
    assert "--kill-on-bad-exit=1 --cpus-per-task=8 '--container-image=a b.sqsh' /usr/bin/env" in srun

    harness.attempt(
        "cluster=slurm", "cluster.nodes=2", "cluster.gpus_per_node=2", "cluster.sbatch.hold=true", "run.dir=root"
    )
    job = read_job(read_statuses("root")[0])
    assert (job["NumNodes"], job["NumTasks"], job["TimeLimit"], job["Requeue"]) == ("2-2", "4", "04:00:00", "1")
    assert job["TresPerNode"].endswith("gpu:2")


@pytest.mark.full
@pytest.mark.cold_start
def test_a_job_that_is_cancelled_while_it_trains_saves_and_stays_stopped(harness, monkeypatch, tmp_path):
    faults = FaultInjector(tmp_path / "faults", monkeypatch)
    faults.hold(2)
    harness.attempt("cluster=slurm", "cluster.gpus_per_node=0", "run.dir=root")
    faults.held(2, ranks=1)
    harness.command("cancel", "root")
    time.sleep(1)
    faults.release(2)
    (status,) = wait_until_idle("root")
    assert (status.state, status.cause, read_job(status)["Restarts"]) == ("interrupted", "cancelled", "0")
    assert list_runs("root")[0].checkpoint_steps() == [2]


STOPS_AT_A_SIGNAL = """
import os, signal
from pathlib import Path
from submitit.core.submission import process_job
from harness.sweeps.launchers import slurm_task as job

def run_task(task):
    Path(f"started-{os.environ.get('SLURM_RESTART_COUNT', 0)}").write_text(os.environ["HARNESS_CACHE"])
    return 128 + signal.sigwait(job.REQUEUE_SIGNALS)

job.run_task = run_task
process_job("root/.sweep/jobs")
"""


@pytest.mark.cold_start
@pytest.mark.full
def test_only_its_own_requeues_count_and_they_need_no_exported_environment(harness):
    python = Path("python").absolute()  # which spares the job three imports of torch
    python.write_text(f"#!/bin/sh\nexec {sys.executable} -P -c {shlex.quote(STOPS_AT_A_SIGNAL)}\n")
    python.chmod(0o755)
    bare = ("cluster.sbatch.export=NONE", "cluster.srun.export=NONE", f"cluster.python={python}")
    request = ("cluster=slurm", "cluster.gpus_per_node=0", "cluster.max_requeues=1", "run.dir=root")
    assert harness.attempt(*request, *bare).status == 0
    (status,) = read_statuses("root")

    def has_started(restarts):
        time.sleep(0.3)
        assert read_job(status)["JobState"] not in ("FAILED", "PREEMPTED")
        return Path(f"started-{restarts}").exists()

    wait_until(lambda: has_started(0))
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    wait_until(lambda: has_started(1))
    slurm("scancel", "--signal=USR2", status.entry.job)
    wait_until(lambda: has_started(2))
    slurm("scancel", "--signal=USR2", status.entry.job)
    wait_until_idle("root")
    assert (read_job(status)["JobState"], read_job(status)["Restarts"]) == ("FAILED", "2")
    assert Path("started-2").read_text() == os.environ["HARNESS_CACHE"]


def test_a_dry_run_shows_the_script_that_is_submitted_and_has_slurm_judge_it(harness):
    command = ("-m", "cluster=slurm", "cluster.sbatch.hold=true", "seed=0,1,2", "run.dir=root")
    shown = harness.attempt(*command, "--dry-run")
    assert shown.status == 0 and not shown.err
    assert "Invalid partition name" in harness.refusal(*command, "cluster.partition=typo", "--dry-run")
    assert not Path("root").exists() and not slurm("squeue", "--noheader", "--states=pending")
    harness.attempt(*command)
    submitted = slurm("scontrol", "write", "batch_script", read_statuses("root")[0].entry.job, "-")
    assert shown.out.partition("Batch script 1 of 1:")[2].strip() == submitted.strip()


def test_a_job_that_dies_before_it_can_say_so(harness):
    result = harness.attempt("cluster=slurm", "cluster.python=/no/such/python", "cluster.wait=true", "run.dir=root")
    assert result.status == 1
    assert "SLURM says FAILED" in result.out and "_log.out" in result.out


def run_in_terminal(*command):
    """Runs a command of SLURM's that needs a terminal."""
    line = shlex.join(map(str, command))
    subprocess.run(["script", "--quiet", "--return", "--command", line, os.devnull], check=True, input="", text=True)


@pytest.mark.cold_start
def test_only_a_command_that_every_task_runs_is_a_rank():
    Path("rank.py").write_text(
        "import sys\nfrom harness.distributed.env import read_dist_env as current_launch\nlaunch = current_launch()\n"
        "print(sys.argv[1], launch and (launch.rank, launch.world_size), file=open('ranks', 'a'))\n"
    )
    rank = f"{sys.executable} rank.py"
    Path("typed").write_text(f"[ $SLURM_PROCID = 0 ] || exit 0\n{rank} typed\nsrun --overlap -n2 {rank} nested\n")
    run_in_terminal("srun", "--ntasks=2", "--pty", "bash", "--norc", "-m", "-c", ". ./typed")
    run_in_terminal("srun", "--ntasks=2", "--pty", "sh", "-c", f"{rank} script; true")
    assert sorted(Path("ranks").read_text().splitlines()) == [
        "nested (0, 2)", "nested (1, 2)", "script (0, 2)", "script (1, 2)", "typed None",
    ]  # fmt: skip


@pytest.mark.full
def test_under_the_users_own_srun_inside_salloc_with_enroots_variables(harness, models):
    overrides = (*SMALL, "train.max_steps=2")
    enroot = ("sh", "-c", 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec "$@"', "sh")
    train = (sys.executable, REPOSITORY / "train.py", *tiny(models(), *overrides, "engine.processes=2"))
    shell = ("srun", "--interactive", "--preserve-env", "--pty")  # as salloc starts one under use_interactive_step
    run_in_terminal("salloc", "--nodes=1", "--ntasks=2", *shell, "srun", *enroot, *train)
    (run,) = map(RunOutputs, Path("runs").iterdir())
    assert run.record["hardware"]["ranks"] == 2
    assert_equal(run.results(), harness.train(*overrides).results())


def test_a_pipeline_waits_through_dependencies_and_a_failed_parent_blocks_only_its_children(harness, models):
    steps = ("train.max_steps=2", "seed=0,1", "dpo:stage.beta=0.1", "cluster=slurm", "cluster.gpus_per_node=0")
    command = ("sweep", "sft_then_dpo", *tiny(models(), *SMALL, *steps), "run.dir=root")
    obstacle = Path("root", parse_table(harness.command(*command, "--dry-run").out, "member")[1][0], "config.json")
    obstacle.parent.mkdir(parents=True)
    obstacle.touch()
    assert harness.command(*command, "sft:cluster.sbatch.hold=true").status == 0, harness.last.err
    queued = read_statuses("root")
    for parent, child in zip(queued[:2], queued[2:], strict=True):
        assert read_job(child)["Dependency"] == f"afterok:{parent.entry.job}(unfulfilled)"
    slurm("scontrol", "release", queued[0].entry.job.partition("_")[0])
    assert [status.state for status in wait_until_idle("root")] == ["finished", "failed", "finished", "blocked"]
    assert "blocked (sft-seed_1" in harness.command("status", "root").out

    obstacle.unlink()
    result = harness.command(*command, "cluster.wait=true")
    assert (
        result.status == 0
        and "2 of 4 runs to launch" in result.out
        and not slurm("squeue", "--noheader", "--states=pending")
    )
    parent, child = list_runs("root")[1::2]
    by_hand = ("stage=dpo", f"model.name={parent.path}", "seed=1", "train.max_steps=2", "data.eval_fraction=0.1")
    assert child.record["parents"] == [str(parent.path)]
    assert_equal(child.results(), harness.train(*SMALL, *by_hand).results())


def test_hydras_launcher_submits_a_sweep_and_eval_submits_a_job_for_each_run(harness):
    launcher = ("hydra/launcher=submitit_slurm", "hydra.launcher.gpus_per_node=0", "hydra.launcher.timeout_min=17")
    assert harness.attempt("-m", *SMALL, "train.max_steps=1", "seed=0,1", *launcher, "run.dir=root").status == 0
    assert [read_job(status)["TimeLimit"] for status in wait_until_idle("root")] == ["00:17:00"] * 2
    on_slurm = ("cluster=slurm", "cluster.gpus_per_node=0", "cluster.wait=true")
    assert harness.command("eval", "root", "data.test_path=demo:chat", *on_slurm).status == 0, harness.last
    submitted = [run.record["metrics"]["test/loss"] for run in list_runs("root")]
    assert harness.command("eval", "root", "data.test_path=demo:chat", "--name", "here").status == 0
    assert_equal(submitted, [run.record["metrics"]["test/here/loss"] for run in list_runs("root")])
    assert [status.state for status in read_statuses("root")] == ["finished"] * 2
