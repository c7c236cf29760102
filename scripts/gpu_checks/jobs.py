"""Trains a tiny model for three steps, and compares the run with a baseline: padded, in fp32, on the CPU."""

import functools
import uuid
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from harness.sweeps.launchers.worker import train
from harness.training.callbacks import run_recorder
from tests.support.mocks.rollouts import wave_reward
from tests.support.runs import RunOutputs, compose_settings
from tests.support.tiny.embedding import ENCODERS, make_encoder
from tests.support.tiny.language_models import TinyModels
from tests.support.tiny.rows import stage_rows
from tests.support.tiny.vision import make_vision_model, mixed_rows

STEPS = 3
# These are relative, for losses and gradient norms. The weights are large, so a wrong mask or position exceeds them.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.1, "pure_bf16": 0.1}
COMMON = (
    f"train.max_steps={STEPS} train.batch_size=4 train.micro_batch_tokens=200 train.save_every=1 "
    "train.keep_checkpoints=null optimizer.lr=3e-4 logger=none"
)
SAMPLING = "stage.max_new_tokens=4 stage.beta=0.1"
STAGE_OVERRIDES = {
    "pt": "data.max_length=40",
    "ppo": f"{SAMPLING} stage.epochs=1",
    "grpo": f"{SAMPLING} stage.group_size=2",
}
REQUIRED_PACKAGES = {
    "qlora": "bitsandbytes",
    "8bit": "bitsandbytes",
    "engine=zero": "deepspeed",
    " embed ": "sentence_transformers",
}


def select_cases(cases, small):
    return cases[:1] if small else cases


def build_overrides(case, *more):
    """Returns the overrides of a case, with a new `run.dir` last. A case is `FAMILY[+VISION_ENCODER] STAGE ...`."""
    model_spec, stage, *case_overrides = case.split()
    family, _, vision_encoder = model_spec.partition("+")
    for word, package in REQUIRED_PACKAGES.items():
        if word in " ".join([case, *more]):
            import_module(package)

    models = TinyModels(Path("models").absolute())
    model = make_encoder(models, family) if family in ENCODERS else models(family)
    rows = mixed_rows(8) if vision_encoder else stage_rows(stage, 8)
    overrides = [*COMMON.split(), f"model.name={model}", f"stage={stage}", f"data.path={rows}"]
    overrides += STAGE_OVERRIDES.get(stage, "").split()
    if stage in ("ppo", "grpo"):
        overrides.append(wave_reward())
    if stage == "distill":
        overrides.append(f"stage.teacher={models(family, seed=1)}")
    if vision_encoder:
        overrides.append(f"model.vision_tower={make_vision_model(models, vision_encoder)}")
    return [*overrides, *case_overrides, *more, f"run.dir={Path(uuid.uuid4().hex).absolute()}"]


def get_outputs(overrides):
    return RunOutputs(Path(overrides[-1].removeprefix("run.dir=")))


def train_case(case, *more):
    overrides = build_overrides(case, *more)
    with patch.object(run_recorder, "plot_metrics"):
        train(compose_settings(*overrides))
    return get_outputs(overrides)


@functools.cache
def train_baseline(case):
    return train_case(case, "engine.device=cpu", "train.precision=fp32", "model.fast_path=false")


def assert_close_runs(tolerance, run, baseline, steps=STEPS):
    """Returns the largest relative difference in loss or gradient norm over the first steps."""
    differences = []
    for line, expected in list(zip(run.read_metrics(), baseline.read_metrics(), strict=True))[:steps]:
        names = [name for name in ("train/loss", "train/grad_norm") if name in line]
        differences += [abs(line[name] - expected[name]) / max(abs(expected[name]), 0.1) for name in names]
        if len(names) == 1:  # the step overflowed in fp16 and changed no weight, so later steps cannot be compared
            break
    assert max(differences) <= tolerance, f"the runs differ by {max(differences):.2g}, more than {tolerance}"
    return max(differences)
