"""Plans and launches a sweep: it works out the runs, and starts or submits those that have not finished."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

from harness.core.errors import RunError, UserError
from harness.settings.composition.composer import Composer
from harness.settings.plugins import imported_files
from harness.storage.code_snapshot import snapshot_plugins
from harness.sweeps import changed_code, states
from harness.sweeps.changed_code import Decision
from harness.sweeps.grid import SweepGrid
from harness.sweeps.launchers.start import start_runs
from harness.sweeps.manifest import SweepManifest
from harness.sweeps.members import Member, get_default_root
from harness.sweeps.pipeline import build_members, sort_steps
from harness.sweeps.planning.actions import RERUN, RESUME, RETRY, START, choose_actions, choose_next_wave_action
from harness.sweeps.planning.checks import acquire_lock, check_can_launch, check_no_undecided_changes
from harness.sweeps.planning.plan import LaunchPlan
from harness.sweeps.prefetch import Prefetcher
from harness.sweeps.reconcile import reconcile_earlier_members
from harness.sweeps.schema import SelectSettings
from harness.sweeps.waves.points import GridRuns
from harness.sweeps.waves.stored_launch import save_launch

log = logging.getLogger(__name__)


class Sweep:
    """A sweep whose settings have been validated. It has one grid for each step of a pipeline."""

    def __init__(
        self,
        grids: Sequence[SweepGrid],
        composer: Composer,
        config_name: str,
        rerun: Sequence[str],
        changed_code: Decision | None = None,
    ) -> None:
        self._rerun_patterns = rerun
        self._decision = changed_code
        self._composer = composer
        self._grids = [GridRuns(grid, composer) for grid in grids]
        self._steps = sort_steps([each.first_wave for each in self._grids])
        self.has_waves = grids[0].has_waves  # a pipeline has none
        roots = {settings.run.dir for _, points in self._steps for _, settings in points}
        if len(roots) > 1:
            raise UserError(
                "run.dir or hydra.sweep.dir is the sweep directory, and must be the same for all runs. "
                "hydra.sweep.subdir names the folder of each run."
            )
        self.root = Path(roots.pop() or get_default_root(grids[0], config_name))
        self.length: dict[str, float] = {}
        """A new value of `train.max_steps` or `train.epochs`, to which this launch makes every run longer."""

    def describe_size(self) -> str | None:
        """Returns how many runs the sweep may take, if it is a comparison."""
        return self._grids[0].describe_size()

    def plan(self, *, runs_locally: bool | None = None) -> LaunchPlan:
        """Works out what a launch would do. It changes nothing on disk but caches."""
        manifest = SweepManifest.open(self.root, may_be_new=True)
        manifest.length = self.length or manifest.length
        prefetcher = Prefetcher(manifest.pins, manifest.first_code)
        members, statuses = self._register_members(manifest, prefetcher, runs_locally)
        pruning = self._get_pruning()
        reconcile_earlier_members(manifest, members, statuses)
        reruns = self._match_rerun_patterns(members)
        actions = choose_actions(members, statuses, reruns, pruning)

        all_changes = changed_code.find_changes(manifest, members, statuses, self._decision)
        changes = {identity: change for identity, change in all_changes.items() if actions.get(identity) != RERUN}
        more_reruns, undecided = changed_code.apply_decision(manifest, changes, self._decision, actions)
        if more_reruns:
            actions = choose_actions(members, statuses, reruns | more_reruns, pruning)

        resumed = {
            identity
            for identity, action in actions.items()
            if action in (START, RESUME, RETRY) and changed_code.has_progress(manifest, statuses[identity])
        }
        return LaunchPlan(manifest, members, actions, prefetcher, pruning, resumed, undecided, self.has_waves)

    def _register_members(
        self, manifest: SweepManifest, prefetcher: Prefetcher, runs_locally: bool | None
    ) -> tuple[list[Member], dict[str, states.MemberStatus]]:
        """Adds the runs that are known so far to the manifest. Returns them, and the status of all its runs."""
        queue = states.query_slurm(manifest)
        steps = self._steps
        if self.has_waves:
            known = states.get_statuses(manifest, queue, runs_locally=runs_locally)
            steps = [self._grids[0].list_so_far(manifest, known, prefetcher)]
        members = build_members(steps, manifest, prefetcher)
        for grid, _ in steps:
            if grid.select:
                manifest.selections[grid.step or ""] = grid.select.model_dump()
            if grid.tune:
                manifest.tuned_key = grid.tune.key
        return members, states.get_statuses(manifest, queue, runs_locally=runs_locally)

    def _get_pruning(self) -> dict[str, SelectSettings]:
        grids = [grid for grid, _ in self._steps if grid.search and grid.search.prune]
        return {grid.step or "": grid.select or SelectSettings() for grid in grids}

    def launch(self) -> LaunchPlan:
        """Submits the runs for SLURM, and runs the local ones to their end. Returns the plan that it followed."""
        plan = self.plan()  # first without the lock, so that a mistake leaves no folder behind
        check_can_launch(plan, is_dry_run=False)
        with ExitStack() as stack:
            acquire_lock(plan.manifest, stack)
            stored_version = SweepManifest.open(self.root, may_be_new=True).version
            if stored_version != plan.manifest.version or plan.manifest.driver:
                plan = self.plan(runs_locally=False)  # another launch came in between
                check_no_undecided_changes(plan)
            self._execute(plan)
        return plan

    def launch_next_wave(self, request: Path | None = None) -> LaunchPlan:
        """Launches only the runs that are new. A job gives the stored `request` that it follows."""
        with ExitStack() as stack:
            acquire_lock(SweepManifest.open(self.root), stack)
            manifest = SweepManifest.open(self.root)
            known = set(manifest.members)
            prefetcher = Prefetcher(manifest.pins, manifest.first_code)
            members, statuses = self._register_members(manifest, prefetcher, runs_locally=False)
            if known.isdisjoint(member.identity for member in members):
                raise RunError("The model or the data has changed since the sweep was launched. Launch it again.")
            changes = changed_code.find_changes(manifest, members, statuses, None)
            actions = {member.identity: choose_next_wave_action(statuses[member.identity]) for member in members}
            _, undecided = changed_code.apply_decision(manifest, changes, None, actions)
            plan = LaunchPlan(manifest, members, actions, prefetcher, self._get_pruning(), set(), undecided, True)
            if plan.to_launch:
                check_no_undecided_changes(plan)
                plan.prefetcher.download()
                self._execute(plan, request)
        return plan

    def _execute(self, plan: LaunchPlan, wave_request: Path | None = None) -> None:
        manifest = plan.manifest
        manifest.driver = None
        log.info("%s: %s of %s runs to launch.", manifest.root, f"{len(plan.to_launch):,}", f"{len(plan.members):,}")
        plugins = snapshot_plugins(manifest.state_dir / "plugins", imported_files())
        stored = wave_request or save_launch(manifest, [each.grid for each in self._grids], self._composer, plugins)
        manifest.last_launch = stored.name
        if manifest.length:
            log.info("This sweep has been made longer: %s", *(f"train.{key}={n}" for key, n in manifest.length.items()))
        if plan.to_launch:
            start_runs(plan, plugins, stored if self.has_waves else None)
        else:
            manifest.save()

    def _match_rerun_patterns(self, members: Sequence[Member]) -> set[str]:
        identities = set()
        for pattern in self._rerun_patterns:
            matches = {member.identity for member in members if fnmatchcase(member.entry.name, pattern)}
            if not matches:
                raise UserError(f"--rerun {pattern} matches no run's name. --dry-run lists them; * is a wildcard.")
            identities |= matches
        return identities
