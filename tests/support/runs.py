"""Running the product in this process, as its command line does."""

import functools
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import torch
import yaml
from safetensors.torch import load_file

from harness.cli.main import main
from harness.core.settings.base import package_resource
from harness.distributed.context import DistContext
from harness.settings.composition.composer import Composer
from harness.storage.run_folder import RunFolder
from harness.training.setup.build import build_trainer
from harness.training.setup.prepare_model import prepare_model
from harness.training.setup.run_spec import load_run_spec
from harness.training.signals import SignalHandler

REPOSITORY = Path(__file__).parents[2]
composer = functools.cache(Composer)


def compose_settings(*overrides):
    return composer().settings(composer().parse_single([str(override) for override in overrides]))


def select_by_key(overrides):
    """Rewrites `stage=dpo` as `stage.name=dpo`, and so on, where the two mean the same.

    Hydra composes each new combination of files in about the time of a tiny run. Setting a key costs nothing.
    """
    words = [str(override) for override in overrides]
    if any(word.startswith(("-", "+", "~", "experiment=", "model=", "data=")) for word in words):
        return words
    keys = []
    for group in ("stage", "method", "optimizer", "schedule", "engine", "logger"):
        choices = [word for word in words if word.startswith(f"{group}=")]
        if set(choices) <= _choices_that_only_set_a_name():
            keys += [choice.replace("=", ".name=") for choice in choices]
            words = [word for word in words if word not in choices]
    return keys + words


@functools.cache
def _choices_that_only_set_a_name():
    files = package_resource("conf").glob("*/*.yaml")
    return {
        f"{file.parent.name}={file.stem}" for file in files if yaml.safe_load(file.read_text()) == {"name": file.stem}
    }


def tiny(model, *overrides):
    """Returns the overrides of a quiet run on the CPU, in fp32."""
    return [f"model.name={model}", "logger=none", "train.precision=fp32", "engine.device=cpu", *map(str, overrides)]


@dataclass
class CommandResult:
    """The exit status and the output of a command."""

    status: int
    out: str
    err: str


class RunOutputs(RunFolder):
    """A run folder, with the readers that tests need."""

    @property
    def record(self):
        return json.loads(self.record_file.read_text())

    def column(self, name):
        return [line[name] for line in self.read_metrics() if name in line]

    def results(self):
        """Returns every line of metrics, without the timings."""
        return [{k: v for k, v in line.items() if not k.startswith("perf/")} for line in self.read_metrics()]

    def weights(self):
        return {
            str(file.parent.relative_to(self.model) / name): value
            for file in self.model.rglob("*.safetensors")
            if file.parent.name != "base"
            for name, value in load_file(file).items()
        }

    def snapshot(self):
        return {path: path.read_bytes() for path in self.path.rglob("*") if path.is_file()}


def assert_same_run(actual, expected):
    """Asserts that the metrics and the weights are equal, bit for bit."""
    assert actual.results() == expected.results()
    assert expected.weights()
    torch.testing.assert_close(actual.weights(), expected.weights(), rtol=0, atol=0)
    assert actual.record["status"] == "finished"


class Harness:
    """Runs the commands in this process, by default on a tiny Llama in fp32."""

    def __init__(self, models, folder, capsys):
        self.models = models
        self._folder = folder
        self._capsys = capsys
        self._numbers = count()

    def command(self, *arguments):
        self._capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        self.last = CommandResult(status, *self._capsys.readouterr())
        return self.last

    def attempt(self, *overrides):
        return self.command("train", *tiny(self.models(), *overrides))

    def train(self, *overrides, into=None, status=0):
        folder = into.path if into else self._folder / f"run{next(self._numbers)}"
        result = self.command("train", *select_by_key(tiny(self.models(), f"run.dir={folder}", *overrides)))
        assert result.status == status, result.err
        return RunOutputs(folder)

    def refusal(self, *overrides):
        """Returns the error message of a training command that must exit with status 2."""
        result = self.attempt(*overrides)
        assert result.status == 2, result
        assert "Traceback" not in result.err
        return result.err

    def inputs(self, *overrides):
        return load_run_spec(compose_settings(*select_by_key(tiny(self.models(), *overrides))))

    def loop(self, *overrides):
        """Builds a trainer without running it. Returns its parts and those of its runtime in one flat namespace."""
        spec = self.inputs(f"run.dir={self._folder / 'unused'}", *overrides)
        ranks = DistContext(torch.device("cpu"))
        trainer = build_trainer(prepare_model(spec, ranks), SignalHandler(ranks))
        parts = vars(trainer) | vars(trainer.runtime) | {"settings": spec.settings, "rates": trainer.lr_scheduler}
        return SimpleNamespace(**parts, step=trainer.step)


def compute_loss_and_gradients(loop, step=1):
    """Returns one step's metrics, and its unclipped gradients under the names that transformers uses."""
    accumulator = loop.services.begin("train", step)
    policy = loop.executor.engine.policy
    policy.zero_grad()
    for update in loop.stage.updates(loop.batches.at(step)):
        loop.executor.train(update, accumulator)
    gradients = {
        name.removeprefix("lm."): value.grad.clone()
        for name, value in policy.trainable_parameters()
        if value.grad is not None
    }
    return accumulator.means(loop.executor.ranks), gradients


def start_training(*arguments, **options):
    """Starts `python train.py` in a new process."""
    command = [sys.executable, str(REPOSITORY / "train.py"), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
