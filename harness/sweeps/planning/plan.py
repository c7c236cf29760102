"""The plan of one launch of a sweep."""

from dataclasses import dataclass

from harness.distributed.settings import SlurmSettings
from harness.storage.code_snapshot import get_snapshot_folder
from harness.sweeps.changed_code import CodeChange
from harness.sweeps.launchers import slurm
from harness.sweeps.launchers.local import LaunchRequest
from harness.sweeps.manifest import SweepManifest
from harness.sweeps.members import Member
from harness.sweeps.planning.actions import LAUNCHING_ACTIONS
from harness.sweeps.prefetch import Prefetcher
from harness.sweeps.schema import SelectSettings


@dataclass(frozen=True)
class LaunchPlan:
    """What a launch will do with each run of a sweep."""

    manifest: SweepManifest
    members: list[Member]
    actions: dict[str, str]
    """The action for each run, by its identity."""
    prefetcher: Prefetcher
    pruning: dict[str, SelectSettings]
    """The selection metric of each step whose search prunes."""
    resumed: set[str]
    """The identities of the runs that continue from a checkpoint."""
    undecided: list[CodeChange]
    """The runs whose code has changed, if the user has not said what to do with them."""
    has_waves: bool = False

    @property
    def to_launch(self) -> list[Member]:
        """The runs to start, locally or on SLURM."""
        return [member for member in self.members if self.actions[member.identity] in LAUNCHING_ACTIONS]

    @property
    def to_submit(self) -> list[Member]:
        """The runs to submit to SLURM."""
        return [member for member in self.to_launch if uses_slurm(member)]

    def batch_scripts(self) -> list[tuple[SlurmSettings, str]]:
        """Returns a batch script for each distinct resource request that a launch would submit."""
        if not self.to_submit:
            return []
        code = get_snapshot_folder(self.manifest.snapshots_dir)
        wave_request = self.manifest.launches_dir / "REQUEST" if self.has_waves else None
        return slurm.render_scripts(self.manifest, self.to_submit, code, wave_request)

    @property
    def is_blocking(self) -> bool:
        """Whether the command returns only when the runs have ended."""
        return all(member.settings.cluster.waits_for_jobs for member in self.members)


def uses_slurm(run: Member | LaunchRequest) -> bool:
    return isinstance(run.settings.cluster, SlurmSettings)
