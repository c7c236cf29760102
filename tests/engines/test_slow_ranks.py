"""One rank's long work must not run into the timeout of the collectives."""

import time
from datetime import timedelta

import pytest

from harness.data.preparing import Preparer
from harness.engines import ranks
from harness.training.checkpoints import Checkpointer
from harness.training.run import train_on
from tests.support import many_ranks
from tests.support.reference import assert_equal
from tests.support.runs import Run, tiny

TIMEOUT = 8


@pytest.mark.slow
def test_slow_tokenising_and_a_rank_that_is_slow_to_save(harness, models, tmp_path):
    run = Run(tmp_path / "slow")
    case = tiny(models(), "engine=fsdp", "train.max_steps=2", f"run.dir={run.path}")
    many_ranks.train_on_ranks([case], module="tests.engines.test_slow_ranks")
    assert (tmp_path / "published-early").read_text() == "[]"
    assert_equal(run.results(), harness.train("train.max_steps=2").results())


def train_slowly(group, settings):
    def table(preparer, *arguments, original=Preparer.table):
        time.sleep((TIMEOUT + 2) * group.is_leader)
        return original(preparer, *arguments)

    def save(checkpointer, step, original=Checkpointer.save):
        if not group.is_leader:
            time.sleep(2)
            run = Run.of(settings)
            run.path.with_name("published-early").write_text(str(run.checkpoint_steps()))
        original(checkpointer, step)

    Preparer.table, Checkpointer.save = table, save
    train_on(group, settings)


if __name__ == "__main__":
    ranks.COLLECTIVE_TIMEOUT = timedelta(seconds=TIMEOUT)
    many_ranks.main(train_slowly)
