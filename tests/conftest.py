"""The suite's markers and shared fixtures. docs/development.md describes its three sizes."""

import os

# Before the libraries are imported, which read these once.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", USE_HUB_KERNELS="0")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already use every core
for name in ("WANDB_API_KEY", "RANK", "WORLD_SIZE", "LOCAL_RANK"):
    os.environ.pop(name, None)

from harness.tracking.console import setup_logging  # noqa: E402

setup_logging()

import gc  # noqa: E402
import re  # noqa: E402
import sys  # noqa: E402
from collections import defaultdict  # noqa: E402
from contextlib import ExitStack  # noqa: E402
from pathlib import Path  # noqa: E402

import absl.logging  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from tests.support.forking import run_fork_servers  # noqa: E402

# The fixtures import the product themselves. Under xdist, the process that only hands out tests then needs no torch.

# ROUGE and TensorBoard import absl. It would close pytest's captured stream once another library configures logging.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__

MAX_WORKERS = 4  # each takes a gigabyte, and half a minute to import
MARKERS = (
    "slow: starts processes, downloads a model or takes over half a second; `-m 'not slow'` is the quick part",
    "full: left out unless `--full` or `-m full` is given",
    "default_cases(n): all but n of this test's cases are marked `full`",
    "cold_start: the processes of this slow test start a real Python, and are not forked from a preloaded one",
    "plots: its runs draw their plots",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests that are marked `full`")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Slow tests often wait, for SLURM or for another rank, so one more worker than there are cores keeps them busy."""
    cores = min(os.cpu_count() or 1, MAX_WORKERS)
    return cores if "not slow" in config.getoption("markexpr") else cores + 1


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the variable, and share the servers
        servers = ExitStack()
        os.environ["HARNESS_TEST_PYTHON"] = str(servers.enter_context(run_fork_servers()))
        config.add_cleanup(servers.close)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    expand_case_markers(items)
    if not config.getoption("full") and not re.search(r"\bfull\b", config.getoption("markexpr")):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    # Slow tests go first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def expand_case_markers(items):
    """`default_cases(n)` marks all but n of a test's cases `full`. Those n are evenly spread, from first to last."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("default_cases"):
            cases[item.function].append(item)
    for group in cases.values():
        (count,) = group[0].get_closest_marker("default_cases").args
        kept = {round(index * (len(group) - 1) / max(count - 1, 1)) for index in range(count)}
        for index, item in enumerate(group):
            if index not in kept:
                item.add_marker("full")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("HARNESS_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"HARNESS_NO_SKIPS is set, and this was skipped: {report.longrepr}"
    return report


def pytest_collection_finish():
    os.fsync = lambda descriptor: None  # no test cuts the power, and the suite would wait minutes for the disk
    gc.freeze()  # or every full collection walks all that the libraries imported


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # with what this test imported


@pytest.fixture(autouse=True)
def plots_only_where_looked_at(request, monkeypatch):
    """Skips the plots, which would take a third of a tiny run's time."""
    from harness.reporting.render import files
    from harness.training.callbacks import run_recorder

    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(run_recorder, "plot_metrics", lambda *_: None)
        monkeypatch.setattr(files, "draw_plots", lambda *_: ())


@pytest.fixture(autouse=True)
def fork_instead_of_starting_python(request, monkeypatch):
    if request.node.get_closest_marker("slow") and not request.node.get_closest_marker("cold_start"):
        monkeypatch.setattr(sys, "executable", os.environ["HARNESS_TEST_PYTHON"])


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.support.tiny.language_models import TinyModels

    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def own_folder_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))


@pytest.fixture(autouse=True)
def plugins_are_forgotten():
    from harness.core.settings import registry
    from harness.settings import plugins
    from harness.stages.preference.loss_registry import LOSSES

    tables = [plugins._imported, LOSSES, *registry._registered.values()]
    before = [dict(table) for table in tables]
    yield
    for table, entries in zip(tables, before, strict=True):
        for key in table.keys() - entries.keys():
            del table[key]


@pytest.fixture
def harness(models, tmp_path, capsys):
    from tests.support.runs import Harness

    return Harness(models, tmp_path, capsys)


@pytest.fixture
def public_data():
    if not os.environ.get("HARNESS_TEST_DATA"):
        pytest.skip("set HARNESS_TEST_DATA to a folder of public data; docs/development.md says which")
    return Path(os.environ["HARNESS_TEST_DATA"])


@pytest.fixture
def started(monkeypatch):
    """Makes a sweep's runs train in this process. Returns the list of the runs that were started."""
    from harness.sweeps.launchers import local
    from harness.sweeps.launchers.worker import run_task

    starts = []

    class InThisProcess:
        """A mock of `RankProcesses`."""

        def __init__(self, task, size, code, gpus, output, parallel_runs, server):
            self.folder = Path(task.config["run"]["dir"])
            self.name = self.folder.name
            self.gpus = gpus
            self.task = task
            self.status = None
            self.beside = [other.gpus for other in starts if other.status is None]
            starts.append(self)

        def poll(self):
            self.task.config["engine"] |= {"device": "cpu", "processes": None}
            self.status = run_task(self.task)
            return self.status

    monkeypatch.setattr(local, "RankProcesses", InThisProcess)
    monkeypatch.setattr(local, "start_fork_server", lambda *_: None)
    return starts
