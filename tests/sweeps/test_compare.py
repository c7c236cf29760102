"""`harness compare`, `tune` and TPE: which runs follow from which results."""

import csv
import json
import math
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.errors import RunError
from harness.storage.run_folder import RunFolder
from harness.sweeps.launchers import local
from harness.sweeps.manifest import SweepManifest
from harness.sweeps.search.history import WORST
from harness.sweeps.search.tuning import search_powers
from harness.sweeps.waves.next_wave import submit_next_wave
from tests.support.runs import RunOutputs, assert_same_run, tiny
from tests.support.sweeps import parse_table
from tests.support.tiny.rows import stage_rows

BEST_RATES = {"lora": 2e-3, "full": 2e-5, "peft": 1e-5}
DIVERGES_ABOVE = 4e-3


def rows_of(file):
    with Path(file).open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


@pytest.fixture
def faked(monkeypatch):
    """Replaces training by a loss that follows from the learning rate. Returns the configs that were run."""
    configs = []

    class Faked:
        failing = ()

        def __init__(self, task, *_):
            self.config = task.config

        def poll(self):
            config = self.config
            configs.append(config)
            rate = config["optimizer"]["lr"]
            steps = 0 if config["train"]["max_steps"] == 0 else 1
            loss = (
                1 + abs(math.log(rate / BEST_RATES[config["method"]["name"]])) + config["seed"] % 7 / 100
                if steps
                else 9
            )
            metrics = {"eval/loss": loss} | ({"test/loss": loss} if config["eval"]["test"] else {})
            record = {"status": "finished", "total_steps": steps, "metrics": metrics}
            if rate > DIVERGES_ABOVE or rate in Faked.failing:
                record |= {"status": "failed", "diverged": rate > DIVERGES_ABOVE, "error": "made up"}
            folder = RunFolder(Path(config["run"]["dir"]))
            folder.write_config(config)
            folder.write_record(record)
            return 0

    monkeypatch.setattr(local, "RankProcesses", Faked)
    monkeypatch.setattr(local, "start_fork_server", lambda *_: None)
    monkeypatch.setattr(local, "POLL_SECONDS", 0)
    monkeypatch.setattr("harness.sweeps.states._is_record_current", lambda *_: True)  # file times are coarse
    Faked.configs = configs
    return Faked


def compare(harness, *arguments):
    return harness.command("compare", *tiny(harness.models(), f"data.path={stage_rows('sft', 20)}", *arguments))


def list_runs(configs, method):
    own = [each for each in configs if each["method"]["name"] == method and each["train"]["max_steps"] != 0]
    return [(each["optimizer"]["lr"], each["seed"]) for each in own]


@pytest.mark.slow
def test_each_arm_is_tuned_until_its_best_is_inside_and_then_runs_fresh_seeds(harness, faked):
    result = compare(harness, "method=lora,full")
    assert result.status == 0 and result.out.startswith("The comparison takes 13 to 21 runs"), result
    tuning = [(rate, 1000) for rate in (6.67e-5, 2e-4, 6e-4, 1.8e-3, 5.4e-3)]  # the last diverges
    assert list_runs(faked.configs, "lora") == [*tuning, (1.8e-3, 0), (1.8e-3, 1), (1.8e-3, 2)]
    assert list_runs(faked.configs, "full") == [
        (6.67e-6, 1000),
        (2e-5, 1000),
        (6e-5, 1000),
        (2e-5, 0),
        (2e-5, 1),
        (2e-5, 2),
    ]
    assert all(each["eval"]["test"] == (each["seed"] != 1000) for each in faked.configs)
    assert {(each["data"]["eval_fraction"], each["data"]["test_fraction"]) for each in faked.configs} == {(0.1, 0.1)}
    (root,) = Path("runs").iterdir()
    selected = [
        (row["arm"], row["n"], row["tuning_runs"]) for row in rows_of(root / "report.csv") if row["selected"] == "true"
    ]
    assert selected == [("untuned", "1", "0"), ("lora", "3", "5"), ("full", "3", "3")]
    assert "Warning" not in result.err and "failed:" not in result.out and "1 diverged" in result.out

    faked.configs.clear()
    assert compare(harness, "method=lora,full").status == 0 and faked.configs == []
    result = compare(harness, "method=lora,full,ia3", "--max-values", "5")
    assert [rate for rate, _ in list_runs(faked.configs, "peft")] == [
        1e-3,
        3e-3,
        9e-3,
        3.33e-4,
        1.11e-4,
        *[1.11e-4] * 3,
    ]
    assert len(faked.configs) == 8 and "ia3: the selected optimizer.lr=0.000111 is the lowest" in result.err
    compare(harness, "method=lora,full,ia3")
    selected = [row["optimizer.lr"] for row in rows_of(root / "report.csv") if row["selected"] == "true"]
    assert selected == ["n/a", "0.0018", "2e-05", "1.23e-05"]


@pytest.mark.slow
def test_a_failed_run_holds_up_only_its_arm_until_the_same_command_retries_it(harness, faked):
    faked.failing = (6e-4,)
    result = compare(harness, "method=lora,full", "seed=0")
    assert result.status == 1 and "lora: it has no final run yet" in result.err
    assert len(list_runs(faked.configs, "lora")) == 3 and len(list_runs(faked.configs, "full")) == 4
    faked.failing = ()
    faked.configs.clear()
    assert compare(harness, "method=lora,full", "seed=0").status == 0
    assert [rate for rate, _ in list_runs(faked.configs, "lora")] == [6e-4, 1.8e-3, 5.4e-3, 1.8e-3]
    result = compare(harness, "optimizer.lr=1000", "--max-values", "4")
    assert result.status == 1 and "every value that tuning has tried diverged" in result.err


@given(
    st.lists(st.one_of(st.integers(0, 3), st.none()), min_size=15, max_size=15),
    st.integers(3, 8),
    st.sets(st.integers(-7, 7)),
)
def test_tuning_ends_at_the_best_of_a_grid_that_it_need_not_widen(losses, limit, unfinished):
    def get_costs(power):
        return WORST if losses[power + 7] is None else (losses[power + 7], 0)

    tried, best = search_powers(get_costs, lambda power: True, limit)
    assert sorted(tried) == list(range(min(tried), max(tried) + 1)) and 3 <= len(tried) <= limit
    if best is None:
        assert {get_costs(power) for power in tried} == {WORST} and len(tried) == limit
    else:
        assert get_costs(best) == min(map(get_costs, tried)) and (min(tried) < best < max(tried) or len(tried) == limit)
    # However far the runs have got, what is asked for is the start of the same list.
    so_far, early_best = search_powers(
        lambda power: None if power in unfinished else get_costs(power), lambda power: True, limit
    )
    assert so_far == tried[: len(so_far)] and early_best == (best if unfinished.isdisjoint(tried) else None)


def list_planned(harness, *arguments):
    result = compare(harness, *arguments, "--dry-run")
    assert result.status == 0, result
    return [name.rpartition("-")[0] for name, _ in parse_table(result.out, "member")]


@pytest.mark.slow
def test_every_combination_is_an_arm_and_a_key_goes_to_the_methods_that_have_it(harness, models):
    planned = list_planned(harness, "method=lora,full", "method.rank=2,4", "seed=5", "--no-tune")
    assert planned == ["untuned-seed_5", "lora_rank_2-seed_5", "lora_rank_4-seed_5", "full-seed_5"]
    assert "method.rank does not apply to method=full" in harness.last.err
    planned = list_planned(
        harness, "method=lora,full", "--tune", "method.rank", "method.rank=2", "seed=5", "--no-untuned"
    )
    assert planned == ["lora-rank_1-seed_1000", "lora-rank_2-seed_1000", "lora-rank_6-seed_1000", "full-seed_5"]
    planned = list_planned(harness, "method=lora,full", "data.system_prompt=a,b", "seed=5", "--no-tune")
    assert planned[:2] == ["untuned_system_prompt_a-seed_5", "untuned_system_prompt_b-seed_5"] and len(planned) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer.lr=1e-4,1e-3", "--no-tune"),
        ("method=lora,full method.rnak=4", "Did you mean method.rank?"),
        ("seed=1,1000", "seed of the tuning runs"),
        ("--tune optimizer.rate", "no arm has a key optimizer.rate"),
        ("--tune optimizer.weight_decay", "Give it a positive number"),
        ("--metric test/loss", "bias"),
        ("--factor 1", "--factor 1.0: should be greater"),
        ("data.eval_fraction=0", "no validation data"),
    ],
)
def test_a_mistake_starts_nothing(harness, arguments, message):
    assert message in compare(harness, *arguments.split()).err and harness.last.status == 2
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_real_comparison_trains_what_a_single_run_would(harness, started):
    common = ("train.max_steps=2", "eval.metrics=exact_match", "eval.max_new_tokens=2")
    result = compare(harness, "method=lora", "seed=0,1", "--max-values", "3", "run.dir=root", *common)
    assert result.status == 0 and "broke the tie" in " ".join(result.out.split()), result
    final = RunOutputs(started[-1].folder)
    given = (
        "data.eval_fraction=0.1",
        "data.test_fraction=0.1",
        "eval.at_start=false",
        f"data.path={stage_rows('sft', 20)}",
    )
    assert_same_run(
        final, harness.train(*common, *given, "seed=1", f"optimizer.lr={final.read_config()['optimizer']['lr']}")
    )
    assert all(row["ci95_total"] and row["p_holm"] for row in rows_of("root/report_differences.csv"))


TPE = """
params: {optimizer.lr: "tag(log, interval(1e-7, 1e-2))", method.rank: "2,4,8"}
search: {trials: %d, sampler: tpe, wave_size: 4}
"""


def search(harness, faked, trials, root):
    faked.configs.clear()
    Path("s.yaml").write_text(TPE % trials)
    harness.command("sweep", "s.yaml", *tiny(harness.models(), f"run.dir={root}"))
    return [(each["optimizer"]["lr"], each["method"]["rank"]) for each in faked.configs]


@pytest.mark.slow
def test_tpe_draws_near_the_best_whatever_the_order_in_which_runs_end(harness, faked, monkeypatch):
    draws = search(harness, faked, 28, "whole")
    distances = [abs(math.log(rate / BEST_RATES["lora"])) for rate, _ in draws]
    assert len(set(draws)) == 28 and sum(distances[16:]) / 12 < 0.6 * sum(distances[:8]) / 8

    original = local.LocalLauncher.__init__
    monkeypatch.setattr(
        local.LocalLauncher,
        "__init__",
        lambda self, manifest, requests, code: original(
            self, manifest, random.Random(0).sample(requests, len(requests)), code
        ),
    )
    first = search(harness, faked, 10, "parts")
    assert first != draws[:10] and set(first) == set(draws[:10])
    assert set(search(harness, faked, 16, "parts")) >= set(draws[10:16])

    # A finished search stays finished if a later version of Optuna would draw other trials.
    monkeypatch.setattr("harness.sweeps.search.tpe.TpeSearch._draw_wave", None)
    search(harness, faked, 16, "parts")
    assert len(SweepManifest.open(Path("parts")).members) == 16


@pytest.mark.slow
def test_a_job_submits_the_next_wave_from_the_files_as_they_were_at_the_launch(harness, faked, monkeypatch):
    def submit(manifest, requests, code, wave_request):
        for request in requests:
            request.mark_launched("1")
            faked(request.task).poll()
        manifest.save()
        folders.append(wave_request)

    folders = []
    monkeypatch.setattr("harness.sweeps.launchers.slurm.submit", submit)
    monkeypatch.setattr("harness.sweeps.launchers.slurm.check_can_submit", lambda manifest: None)
    Path("conf/method").mkdir(parents=True)
    Path("conf/method/mine.yaml").write_text("name: lora\nrank: 3\nalpha: ${method.rank}\n")
    assert compare(harness, "--config-dir", "conf", "method=mine", "cluster=slurm", "run.dir=root").status == 0
    shutil.rmtree("conf")
    monkeypatch.chdir("/")
    for _ in range(5):
        assert submit_next_wave(folders[0]) == 0
    assert len(folders) == 4 and list_runs(faked.configs, "lora")[-3:] == [(1.8e-3, seed) for seed in range(3)]
    assert {(each["method"]["rank"], each["method"]["alpha"]) for each in faked.configs[1:]} == {(3, 3)}
    with Path(faked.configs[0]["data"]["path"]).open("a") as file:
        file.write(json.dumps({"prompt": "a", "completion": "b"}) + "\n")
    with pytest.raises(RunError, match="has changed since the sweep was launched"):
        submit_next_wave(folders[0])
