"""The runs that a sweep consists of, as --dry-run lists them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.core.settings.base import package_resource
from tests.support.runs import REPOSITORY
from tests.support.sweeps import mock_slurm_commands, parse_table
from tests.support.tiny.rows import chats, write_jsonl
from tests.support.tiny.vision import make_vision_model

FILE = """
params:
  seed: 0,1
  train.max_steps: 2
  optimizer.betas: [0.8, 0.9]
arms:
  lora: {method: lora, optimizer.lr: "1e-4,3e-4", method.target: [q_proj, v_proj]}
  "<b>füll/ $(x)": {method: full, optimizer.lr: 1e-5}
select: {metric: eval/loss, mode: min}
"""


@pytest.fixture(autouse=True)
def no_cluster_is_asked(tmp_path, monkeypatch):
    mock_slurm_commands(tmp_path / "slurm", monkeypatch)


@pytest.fixture
def names(harness, models):
    def names(*arguments):
        result = harness.command(*arguments[:2], f"model.name={models()}", *arguments[2:], "--dry-run")
        assert result.status == 0, result.err
        return [name for name, _ in parse_table(result.out, "member")]

    return names


def hashes(names):
    return [name[-8:] for name in names]


def test_arms_are_crossed_with_params_and_the_command_line_wins(names):
    Path("sweeps").mkdir()
    Path("sweeps/mine.yaml").write_text(FILE, encoding="utf-16")
    found = names("sweep", "mine")
    assert [name[:-9] for name in found[::5]] == [
        "lora-seed_0-lr_0.0001-target_q_proj_v_proj",
        "b_f_ll_x-seed_1-method_full-lr_1e-05",
    ]
    assert len(found) == len(set(hashes(found))) == 6
    assert len(names("sweep", "sweeps/mine.yaml", "optimizer.lr=0.1", "seed=range(3)")) == 6
    assert not Path("runs").exists()


@pytest.mark.parametrize("sweep", sorted(file.stem for file in package_resource("sweeps").glob("*.yaml")))
def test_every_shipped_sweep_is_valid_on_the_demo_data(names, models, sweep):
    sizes = {"lora_rank": 27, "lora_vs_full": 18, "preference_losses": 24, "methods": 45, "lora_search": 12}
    sizes |= {"sft_then_dpo": 9, "rlhf": 12, "tinyllava": 9, "connectors": 24, "embedding_losses": 27, "automata": 12}
    sizes["distillation"] = 10
    sizes["objectives"] = 21
    tower = [f"model.vision_tower={make_vision_model(models, 'clip')}"] * (sweep in ("tinyllava", "connectors"))
    text = ["text:data.path=demo:text", "automata:model.name=scratch:gpt2"] * (sweep == "automata")  # not from the web
    if sweep == "metamathqa":
        sizes[sweep] = 1 + 10 * 3  # the untuned model, and each arm's first learning rates
        files = {
            "sources.metamath.path": write_jsonl("a.jsonl", [{"query": "1 + 1?", "response": "2"}]),
            "eval_source.path": write_jsonl("b.jsonl", [{"question": "1 + 2?", "answer": "#### 3"}]),
            "test_path": write_jsonl("c.jsonl", [{"question": "1 + 3?", "answer": "#### 4"}]),
        }
        text = [*(f"data.{key}={file}" for key, file in files.items()), "data.eval_source.config=null"]
    assert len(names("sweep", sweep, *tower, *text)) == sizes[sweep]


def test_a_groups_keys_may_be_nested(names):
    Path("nested.yaml").write_text("params: {method: {rank: 2}}\narms: {a: {method: lora, optimizer: {lr: 0.001}}}")
    expected = names("train", "-m", "method.rank=2", "optimizer.lr=0.5,0.7")
    assert hashes(names("sweep", "nested.yaml", "optimizer.lr=0.5,0.7")) == hashes(expected)


def test_a_member_is_known_by_what_affects_its_result(names, models, tmp_path):
    def identity(*overrides):
        return hashes(names("train", "-m", f"data.path={data}", *overrides))

    data = write_jsonl("a.jsonl", chats(4))
    (base,) = identity()
    same = [
        ("logger=none", "cluster=slurm", "engine=fsdp", "train.save_every=3", "train.micro_batch_tokens=9"),
        ("optimizer.lr=2e-4", "method.alpha=16", "seed=0"),
        (f"data.path={shutil.copy(data, 'b.jsonl')}", f"model.name={shutil.copytree(models(), tmp_path / 'copy')}"),
    ]
    assert [identity(*overrides) for overrides in same] == [[base]] * 3
    assert identity("method.rank=4,8")[1] == base
    different = [identity(change) for change in ("seed=1", "method.rank=4", f"model.name={models(seed=1)}")]
    one_node, two_nodes = identity("cluster=slurm", "cluster.nodes=1,2")  # swept, it sets members apart
    write_jsonl(data, chats(5))
    assert one_node == base
    assert len({base, two_nodes, *(found for (found,) in different), *identity()}) == 6


def test_the_same_command_or_a_wider_one_finds_the_same_root(harness, models):
    def root(*overrides):
        return harness.command("train", "-m", f"model.name={models()}", *overrides, "--dry-run").out.split(":")[0]

    assert root("method.rank=2,4") == root("method.rank=2,4,8", "seed=0,1", "cluster=slurm")
    assert root("method.rank=2,4") != root("method.rank=2,4", "stage=dpo")


def test_hydras_own_ways_of_sweeping(names):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/grid.yaml").write_text(
        "# @package _global_\nhydra:\n  sweeper:\n    params:\n      seed: 1,2\n"
    )
    assert len(names("train", "-m", "--config-dir", "mine", "experiment=grid", "schedule=glob(c*)")) == 4
    assert len(names("train", "-m", "method.target=[q_proj],[q_proj,v_proj]", "seed=0,0")) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=lora,full method.rank=4", "That is in the run with: method=full"),
        ("seed=range(300) method.rank=range(1,300)", "the limit is 50,000"),
        ("seed=0,1 run.dir=runs/${seed}", "the same for all"),
        ("seed=0,1 run.resume=never", "--rerun"),
        ("seed=0,1 --rerun nobody", "matches no run"),
        ("stage=sft,dpo data.path=demo:chat", "needs a chosen and a rejected completion"),
        ("seed=0,1 data.path=missing.jsonl", "no such file"),
        ("optimizer.lr=interval(0,1)", "needs a sweep file"),
        ("cluster=slurm cluster.timeout_min=2", "leaves no time to train"),
        ("cluster=slurm cluster.sbatch.time=5", "Use cluster.timeout_min"),
        ("cluster=slurm cluster.sbatch.test-only=true", "Use --dry-run"),
        ("cluster=slurm engine.processes=2", "more than cluster.gpus_per_node"),
        ("cluster.nodes=2", "use cluster=slurm"),
    ],
)
def test_every_member_is_checked_before_any_starts(harness, overrides, message):
    assert message in harness.refusal("-m", *overrides.split())
    assert not Path("runs").exists()


def test_a_second_line_cannot_reach_the_job_script(harness):
    assert "one line" in harness.refusal("cluster=slurm", "cluster.partition='a\nrm -r b'")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parms: {}", "Did you mean params?"),
        ("params: {seed: 1, seed: 2}", "duplicate key"),
        ("params: [", "not a YAML mapping"),
        ("just words", "there is no key just words"),
        ("- a", "but a list"),
        ("# nothing", "is empty"),
        ("arms: {a: {method.rnak: 1}}", "of the arm a"),
        ("select: {mode: lowest}", "select.mode"),
    ],
)
def test_a_faulty_sweep_file(harness, text, message):
    Path("s.yaml").write_text(text)
    result = harness.command("sweep", "s.yaml")
    assert result.status == 2 and message in result.err


def test_a_mistyped_sweep_or_root(harness):
    assert "Did you mean lora_rank?" in harness.command("sweep", "lora-rank").err
    assert "holds no sweep" in harness.command("status", ".").err


@pytest.mark.slow
@pytest.mark.cold_start
def test_planning_imports_no_torch(models):
    script = f"""
import sys
from harness.cli.commands import cancel, report, status
from harness.cli.main import main
assert main(["sweep", "lora_vs_full", "model.name={models()}", "cluster=slurm", "--dry-run"]) == 0
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, cwd=REPOSITORY)
