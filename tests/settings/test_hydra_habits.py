"""Hydra's flags, its tab completion, partial config files and its submitit launcher."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from harness.cli.completion import list_candidates
from harness.settings.aggregate import GROUPS
from tests.support.sweeps import mock_slurm_commands

TWO_SCREENS = 50


def printed(harness, *arguments):
    result = harness.command("train", *arguments)
    assert result.status == 0, result.err
    return result.out


def resolved(harness, *arguments):
    return yaml.safe_load(printed(harness, "--cfg", "job", "--resolve", *arguments))


def test_help_fits_two_screens_and_each_group_describes_its_keys(harness):
    assert len(printed(harness, "--help").splitlines()) <= TWO_SCREENS
    text = printed(harness, "--help", "method", "method=galore")
    assert "continual_backprop" in text and "method.update_interval=" in text
    for group in GROUPS:
        assert "\n\n  " not in printed(harness, "--help", group), f"a key of {group} has no description"
    assert "Did you mean optimizer?" in harness.command("train", "--help", "optimiser").err


def test_cfg_and_info(harness):
    both = yaml.safe_load(printed(harness, "--cfg", "all", "method=dora"))
    assert both["method"]["dora"] and both["hydra"]["runtime"]["choices"]["method"] == "dora"
    assert list(yaml.safe_load(printed(harness, "--cfg", "hydra"))) == ["hydra"]
    first = printed(harness, "-m", "--cfg", "job", "seed=3,4", "method=full,lora")
    assert (yaml.safe_load(first)["seed"], yaml.safe_load(first)["method"]["name"]) == (3, "full")
    assert first.startswith("# The first run of the sweep")
    info = printed(harness, "--info", "method=dora")
    assert all(part in info for part in ("# searchpath", "# defaults-tree", "  method/dora", "dora: true"))
    assert "# config" not in printed(harness, "--info", "defaults") and not Path("runs").exists()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("harness re", ["resume", "report", "repeat"]),
        ("python train.py meth", ["method.", "method="]),
        ("harness train method=ga", ["method=galore"]),
        ("harness train -m stage=sft,dp", ["stage=sft,dpo"]),
        ("harness train method=galore method.up", ["method.update_interval="]),
        ("harness train model.quantization.b", ["model.quantization.bits="]),
    ],
)
def test_completion(line, expected):
    assert list_candidates(line) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "shown"), [("method=ga", "galore\n"), ("optimizer.weight_", "-o nospace\noptimizer.weight_decay=\n")]
)
def test_bash_completes_with_the_script_that_is_printed(harness, typed, shown):
    script = printed(harness, "-sc", "install=bash") + 'compopt() { echo "$@"; }'
    press_tab = f'COMP_LINE="harness train {typed}" COMP_POINT=99 COMP_WORDBREAKS="= "; _harness_complete harness'
    command = [shutil.which("bash"), "-c", f'{script}\n{press_tab}; echo "${{COMPREPLY[@]}}"']
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == shown


@pytest.mark.slow
def test_a_partial_config_takes_the_rest_from_the_defaults(harness):
    Path("mine.yaml").write_text("stage: dpo\nmethod:\n  rank: 4\noptimizer:\n  lr: 1e-3\n")
    keys = ("method.rank=4", "optimizer.lr=1e-3")
    assert resolved(harness, "--config-name", "mine.yaml") == resolved(harness, "stage=dpo", *keys)
    assert resolved(harness, "-cn", "mine.yaml", "stage=kto", "method=dora") == resolved(
        harness, "stage=kto", "method=dora", *keys
    )
    Path("conf").mkdir()
    Path("conf/study.yaml").write_text("defaults: [method: full, _self_]\nseed: 3\n")
    assert resolved(harness, "-cd", "conf", "-cn", "study") == resolved(harness, "method=full", "seed=3")


@pytest.mark.slow
def test_the_submitit_launcher_submits_what_cluster_slurm_does(harness, monkeypatch, tmp_path):
    mock_slurm_commands(tmp_path / "slurm", monkeypatch)
    theirs = {"partition": "gpu", "timeout_min": 90, "gres": "'gpu:a100:4'", "array_parallelism": 3, "exclude": "n1"}
    launcher = ["hydra/launcher=submitit_slurm", *(f"hydra.launcher.{key}={value}" for key, value in theirs.items())]
    ours = {"partition": "gpu", "timeout_min": 90, "gpu_type": "a100", "gpus_per_node": 4, "max_parallel": 3}
    cluster = ["cluster=slurm", *(f"cluster.{key}={value}" for key, value in ours.items()), "cluster.sbatch.exclude=n1"]
    sweep = ("-m", "seed=0,1", "run.dir=root", "--dry-run")
    expected = harness.attempt(*sweep, *cluster).out
    assert "#SBATCH --partition=gpu" in expected and harness.attempt(*sweep, *launcher).out == expected
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text(
        "# @package _global_\ndefaults: [override /hydra/launcher: submitit_slurm]\n"
        + yaml.safe_dump({"hydra": {"launcher": theirs | {"gres": "gpu:a100:4"}}})
    )
    assert harness.attempt(*sweep, "-cd", "mine", "experiment=own").out == expected
    assert resolved(harness, "-cd", "mine", "experiment=own")["cluster"]["name"] == "local"  # as in Hydra, without -m
