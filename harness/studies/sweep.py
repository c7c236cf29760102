"""Launching a sweep: work out its members, and run or submit the ones that are missing."""

import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from harness.config.cluster import SlurmSettings
from harness.config.compose import Composer
from harness.config.settings import Settings
from harness.errors import RunError, UserError
from harness.storage.cache import file_digest
from harness.storage.code import snapshot_code, snapshot_plugins
from harness.storage.files import locked
from harness.studies import slurm, states
from harness.studies.fetching import Fetcher, check_disk
from harness.studies.grid import Grid, Point
from harness.studies.ledger import Entry, Ledger
from harness.studies.local import Launchable, LocalRunner
from harness.studies.members import Member, default_root, describe_member, validated
from harness.studies.worker import Task

log = logging.getLogger(__name__)

START, RESUME, RETRY, RERUN, SKIP, LEAVE = "start", "resume", "retry", "rerun", "skip (finished)", "skip (under way)"
ACTIONS = {
    states.FINISHED: SKIP, states.RUNNING: LEAVE, states.QUEUED: LEAVE,
    states.INTERRUPTED: RESUME, states.FAILED: RETRY, states.UNSTARTED: START,
}  # fmt: skip
WAIT_SECONDS = 10


@dataclass(frozen=True)
class Plan:
    ledger: Ledger
    members: list[Member]
    actions: dict[str, str]
    """By member identity."""
    fetcher: Fetcher

    @property
    def to_launch(self) -> list[Member]:
        return [member for member in self.members if self.actions[member.identity] not in (SKIP, LEAVE)]

    @property
    def ends_here(self) -> bool:
        """Whether the command returns only when the members have ended."""
        return all(getattr(member.settings.cluster, "wait", True) for member in self.members)


class Sweep:
    def __init__(self, grid: Grid, composer: Composer, config_name: str, rerun: Sequence[str]) -> None:
        self._grid, self._rerun = grid, rerun
        self._validated = validated(grid, composer)
        self.root = Path(self._validated[0][1].run.dir or default_root(grid, config_name))

    def plan(self, *, runs_locally: bool | None = None) -> Plan:
        """Changes nothing on disk but caches."""
        ledger = Ledger.open(self.root, may_be_new=True)
        fetcher = Fetcher(ledger.pins)
        members = _distinct_members(self._validated, fetcher)
        for member in members:
            known = ledger.members.setdefault(member.identity, member.entry)
            known.arms, known.values = member.entry.arms, known.values | member.entry.values
        members = [replace(member, entry=ledger.members[member.identity]) for member in members]
        standings = states.standings(ledger, states.ask_slurm(ledger), runs_locally=runs_locally)
        actions = {member.identity: ACTIONS[standings[member.identity].state] for member in members}
        ledger.select = self._grid.select.model_dump() if self._grid.select else ledger.select
        return Plan(ledger, members, actions | self._reruns(members, actions), fetcher)

    def launch(self) -> Plan:
        plan = self.plan()  # first without the lock, so that a mistake leaves no folder behind
        if any(isinstance(member.settings.cluster, SlurmSettings) for member in plan.to_launch):
            slurm.check_can_submit(plan.ledger)
        plan.fetcher.fetch_weights()
        with ExitStack() as held:
            _claim(plan.ledger, held)
            if Ledger.open(self.root, may_be_new=True).version != plan.ledger.version or plan.ledger.driver:
                plan = self.plan(runs_locally=False)  # another launch came in between
            _launch(plan)
        return plan

    def _reruns(self, members: Sequence[Member], actions: dict[str, str]) -> dict[str, str]:
        chosen: dict[str, str] = {}
        for pattern in self._rerun:
            matches = [member for member in members if fnmatchcase(member.entry.name, pattern)]
            if not matches:
                raise UserError(f"--rerun {pattern} matches no member's name. --dry-run lists them; * is a wildcard.")
            if any(actions[member.identity] == LEAVE for member in matches):
                raise UserError(f"--rerun {pattern} matches a member that is under way. Wait for it, or cancel.")
            chosen |= {member.identity: RERUN for member in matches}
        return chosen


def _distinct_members(points: Sequence[tuple[Point, Settings]], fetcher: Fetcher) -> list[Member]:
    columns = list(dict.fromkeys(override.key for point, _ in points for override in point.overrides))
    members: dict[str, Member] = {}
    for point, settings in points:
        member = describe_member(point, *fetcher.find(settings), columns)
        first = members.setdefault(member.identity, member).entry  # members with the same settings run once
        first.arms = list(dict.fromkeys([*first.arms, *member.entry.arms]))
    return list(members.values())


def _claim(ledger: Ledger, held: ExitStack) -> None:
    try:
        held.enter_context(locked(ledger.lock_file, wait=ledger.driver is None))  # a submission is soon done
    except BlockingIOError:
        raise UserError(f"Another process is running {ledger.root}. See `harness status`.") from None
    except RunError as error:
        raise UserError(f"run.dir: {error} Name a folder that you can write to.") from None


def _launch(plan: Plan) -> None:
    ledger, members = plan.ledger, plan.to_launch
    ledger.driver = None
    log.info("%s: %s of %s members to run.", ledger.root, f"{len(members):,}", f"{len(plan.members):,}")
    if not members:
        ledger.save()
        return
    check_disk(ledger.root, [(member.settings, member.found) for member in members])
    code = snapshot_code(ledger.private / "code")
    launched = time.time()
    plugins = snapshot_plugins(ledger.private / "plugins")
    launchable = [_launchable(ledger, member, launched, plugins) for member in members]
    remote = [member for member in launchable if isinstance(member.settings.cluster, SlurmSettings)]
    here = [member for member in launchable if not isinstance(member.settings.cluster, SlurmSettings)]
    runner = LocalRunner(ledger, here, code)
    with ExitStack() as reruns:
        for member in members:
            if plan.actions[member.identity] == RERUN:
                reruns.enter_context(_set_aside(ledger, member.entry, launched))
        if remote:
            slurm.submit(ledger, remote, code)
        if here:
            runner.run()


def _launchable(ledger: Ledger, member: Member, launched: float, plugins: list[str]) -> Launchable:
    settings = member.settings.changed("run", dir=str(ledger.run(member.entry).path))
    if getattr(settings.logger, "group", "") is None:
        settings = settings.changed("logger", group=ledger.root.name)
    if template := settings.model.template_file:
        settings = settings.changed("model", chat_template=_snapshot(ledger, template))
    if isinstance(settings.cluster, SlurmSettings) and not settings.cluster.has_gpus and not settings.engine.device:
        settings = settings.changed("engine", device="cpu")  # some sites do not hide the GPUs that were not asked for
    task = Task(settings.to_dict(), member.found.files, str(ledger.failure_note(member.entry, launched)), plugins)
    return Launchable(member.entry, settings, task, launched)


def _snapshot(ledger: Ledger, template: Path) -> str:
    copy = ledger.private / f"{file_digest(template)[:16]}.jinja"
    if not copy.exists():
        shutil.copyfile(template, copy)
    return str(copy)


@contextmanager
def _set_aside(ledger: Ledger, entry: Entry, launched: float) -> Iterator[None]:
    """The folder comes back if the member is not sent off after all."""
    folder = ledger.run(entry).path
    aside = ledger.root / "replaced" / f"{entry.name}-{time.strftime('%Y%m%d-%H%M%S', time.localtime(launched))}"
    if folder.exists():
        aside.parent.mkdir(exist_ok=True)
        folder.rename(aside)
    try:
        yield
    finally:
        if entry.launched != launched and aside.exists():
            aside.rename(folder)


def wait_for(plan: Plan) -> list[states.Standing]:
    """The standings of the plan's members, once none is queued or running."""
    while True:
        try:
            standings = states.standings(plan.ledger, states.ask_slurm(plan.ledger), runs_locally=False)
            ours = [standings[member.identity] for member in plan.members]
            if not any(standing.state in states.ACTIVE for standing in ours):
                return ours
        except RunError as error:  # controllers restart
            log.warning("%s Trying again.", error)
        time.sleep(WAIT_SECONDS)
