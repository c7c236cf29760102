"""FSDP gathers the weights once for a rollout where they fit."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from harness.engines import fsdp
from harness.execution.generation.local_sampler import LocalSampler
from harness.training.run import train_on_rank
from tests.support import distributed
from tests.support.runs import RunOutputs, assert_same_run, tiny
from tests.support.tiny.rows import stage_rows


def train_and_count_gathers(ranks, settings):
    """In the run named `full`, rank 1 alone has no room for the weights."""
    counts = []

    def sample(sampler, requests, original=LocalSampler.sample):
        with patch.object(
            _fsdp_param_group, "foreach_all_gather", wraps=_fsdp_param_group.foreach_all_gather
        ) as gather:
            samples = original(sampler, requests)
        counts.append(gather.call_count)
        return samples

    is_full = Path(settings.run.dir).name == "full" and ranks.rank == 1
    with (
        patch.object(LocalSampler, "sample", sample),
        patch.object(fsdp, "SAMPLING_MEMORY_FRACTION", 0.8 * (not is_full)),
    ):
        train_on_rank(ranks, settings)
    if ranks.is_main:
        Path(f"{settings.run.dir}.json").write_text(json.dumps(counts))


@pytest.mark.slow
def test_gathering_once_changes_no_result(models, tmp_path):
    job = ("stage=grpo", f"data.path={stage_rows('grpo', 4)}", "stage.rewards=length", "stage.max_new_tokens=6")
    job += ("engine=fsdp", "method=full", "optimizer.lr=0.01", "train.max_steps=2", "train.batch_size=2")
    distributed.train_on_ranks(
        (tiny(models(), *job, f"run.dir={tmp_path / name}") for name in ("free", "full")), module=__name__
    )
    assert_same_run(RunOutputs(tmp_path / "free"), RunOutputs(tmp_path / "full"))
    groups = 3  # two layers, and the root
    assert json.loads(Path("free.json").read_text()) == [groups] * 2
    assert json.loads(Path("full.json").read_text()) == [6 * groups] * 2


if __name__ == "__main__":
    distributed.main(train_and_count_gathers)
