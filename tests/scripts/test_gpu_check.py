"""The GPU check and the comparison with TRL, at a tiny size on the CPU, so that they keep working."""

import json
import sys

import pytest

from benchmarks.trl_comparison import run_harness, run_trl
from gpu_checks import check, equalities, jobs
from gpu_checks.benchmark import make_workload
from harness.core.settings.registry import get_choices
from tests.support.mocks import flash_attention
from tests.support.mocks.vllm_server import install_as_vllm
from tests.support.runs import composer


@pytest.fixture(autouse=True)
def forget_cached_baselines():
    jobs.train_baseline.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    "part",  # the server's supervisor is started with a flag that a forked Python cannot take
    [pytest.param(part, marks=[pytest.mark.cold_start] * (part == "vllm")) for part in check.PARTS if part != "kernel"],
)
@pytest.mark.full
def test_each_part_passes_at_a_tiny_size(tmp_path, monkeypatch, part):
    monkeypatch.setenv("VLLM_PYTHON", str(install_as_vllm("mock")))
    statuses = check.run(tmp_path / "results.json", [part], "cpu", small=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert set(statuses) == {"ok"}, results
    assert results["finished"] and all(outcome["metrics"] for outcome in results["checks"].values())


def test_a_right_kernel_passes_and_a_wrong_one_fails(tmp_path):
    with flash_attention.mock_flash_kernels():
        assert set(check.run(tmp_path / "results.json", ["kernel"], "cpu", small=True)) == {"ok"}
    with flash_attention.mock_flash_kernels(flash_attention.forward_ignoring_window):
        assert set(check.run(tmp_path / "results.json", ["kernel"], "cpu", small=True)) == {"FAILED"}


def test_the_first_checks_of_every_part_come_first_and_a_skip_shows_in_the_exit_status(tmp_path):
    parts = [name.partition(":")[0] for name in check.order_checks(check.PARTS, "cpu", False, "")]
    assert list(dict.fromkeys(parts)) == list(check.PARTS)
    assert set(parts[: sum(check.FIRST_CHECKS.values())]) == set(check.PARTS) - {"benchmark"}
    statuses = check.run(tmp_path / "results.json", ["families"], "cpu", small=True, deadline=0)
    assert statuses == ["skipped"] * 2 and "the time ran out" in (tmp_path / "results.json").read_text()
    assert [check.choose_exit_status(each) for each in (["ok"], ["ok", "skipped"], ["FAILED", "skipped"])] == [0, 3, 1]


def test_its_cases_name_every_method_and_stage():
    words = {word for case in equalities.CASES for word in case.split()}
    assert {f"method={name}" for name in composer().options("method")} | set(get_choices("stage")) <= words


def test_what_needs_a_missing_package_is_skipped_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    outcome = check.run_check(dict(equalities.list_checks("cpu", small=False))["llama_wide sft method=qlora, fp32"])
    assert (outcome["status"], outcome["why"]) == ("skipped", "needs bitsandbytes")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "dpo", "grpo"])
@pytest.mark.default_cases(1)
def test_the_harness_and_trl_do_the_same_job(tmp_path, stage):
    workload = make_workload(stage, "cpu", small=True)
    own = run_harness.run(workload, tmp_path, [])
    baseline = run_trl.run(workload, tmp_path / "trl", [], tuned=True)
    assert len(own.step_seconds) == len(baseline.step_seconds) == workload.steps and own.flops > 0
    assert own.epochs == baseline.epochs == 1
    assert own.first_loss == (None if stage == "grpo" else pytest.approx(baseline.first_loss, rel=1e-5))
