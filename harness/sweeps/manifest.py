"""The manifest of a sweep, which lists its runs and where each was last launched. Results are in the run folders."""

import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypedDict

from harness.core.errors import UserError
from harness.storage.atomic import write_text
from harness.storage.run_folder import FORMAT, SWEEP_FOLDER, RunFolder, check_format

LOCAL = "local"
"""The `job` of a run that was launched on this machine."""

# The values of `ManifestEntry.launch`.
LATEST = "latest"
"""The run is part of the latest launch."""
EARLIER = "earlier"
"""Only an earlier launch had the run. It stays in reports."""
OUTDATED = "outdated"
"""A later launch has another run in its place. Reports leave it out."""

# The values of `ManifestEntry.role`.
TUNING = "tuning"
"""The run tries a value of the tuned key, and is in no final mean."""
FINAL = "final"
"""The run has the value that tuning selected."""
UNTUNED = "untuned"
"""The run scores the model without training it."""

STORED_FIELDS = (
    "pins", "first_code", "first_images", "selections", "driver", "uses_slurm", "submitters", "version",
    "has_former_defaults", "has_former_learning_rates", "skips_experts", "scores_single_turns", "last_launch",
    "length", "tuned_key", "draws",
)  # fmt: skip
"""The fields of `SweepManifest` that are stored as they are."""


class LauncherProcess(TypedDict):
    """The process that runs a sweep locally."""

    host: str
    pid: int


@dataclass
class ManifestEntry:
    """What the manifest stores about one run. The names of the fields are part of the file format."""

    name: str
    """The name of the run's folder."""
    arms: list[str]
    """The arms that it belongs to. Two arms may have a run in common."""
    cell: str
    """The hash of its seed group, which it shares with the runs that differ from it only in the seed."""
    values: dict[str, object]
    """The value of each key that the sweep set. The keys of its parents are written `STEP:KEY`."""
    seeds: list[int] = field(default_factory=list)
    """Its own seed, then those of its ancestors. The runs of two seed groups are paired by them."""
    cell_name: str = ""
    """A readable name for its seed group."""
    step: str = ""
    """Its step in a pipeline."""
    parents: list[str] = field(default_factory=list)
    """The identities of the runs whose results it needs."""
    launch: str = LATEST
    """One of `LATEST`, `EARLIER` and `OUTDATED`."""
    job: str | None = None
    """The id of its SLURM job, or `LOCAL`."""
    launched: float = 0.0
    """The time of its last launch."""
    code: dict[str, list[str]] | None = None
    """The versions of each plug-in and user file that it has run on. The first release did not store them."""
    accepted_code: dict[str, str] = field(default_factory=dict)
    """The later versions of that code for which the user chose to keep the run."""
    role: str = ""
    """`TUNING`, `FINAL` or `UNTUNED`. It is empty for a run of a plain grid or a search."""

    @property
    def labels(self) -> dict[str, str]:
        """The labels by which W&B groups the run."""
        labels = {"pipeline_step": self.step, "arm": ", ".join(self.arms), "cell": self.cell_name}
        return {key: value for key, value in labels.items() if value}


@dataclass
class SweepManifest:
    """The stored state of a sweep, and the paths within its directory."""

    root: Path
    """The sweep directory."""
    members: dict[str, ManifestEntry] = field(default_factory=dict)
    """The runs by their identity, with parents before their children."""
    pins: dict[str, str] = field(default_factory=dict)
    """The commit that each model and dataset on the Hub had when the sweep first used it."""
    first_code: dict[str, str] = field(default_factory=dict)
    """The hash that each code file named by a key had when the sweep first used it."""
    first_images: dict[str, str] = field(default_factory=dict)
    """For each seed group whose hash does not cover its images, the hash that they had when they were first checked."""
    selections: dict[str, dict[str, str]] = field(default_factory=dict)
    """The `select` settings of each step that has them."""
    driver: LauncherProcess | None = None
    """The process that is running the sweep locally. It stays set if that process is killed."""
    uses_slurm: bool = False
    submitters: list[int] = field(default_factory=list)
    """The ids of the users who have submitted its jobs."""
    version: str = ""
    """A random id that changes at every save, by which a launch notices a concurrent one."""
    has_former_defaults: bool = False
    """Whether the sweep was started before the defaults in `harness.settings.former_defaults` changed."""
    has_former_learning_rates: bool = False
    """Whether the sweep was started before the default learning rates of `dpo` and `grpo` changed."""
    skips_experts: bool = False
    """Whether the sweep was started before LoRA and quantization included a mixture's experts by default."""
    scores_single_turns: bool = False
    """Whether the sweep was started before `eval.metrics` ran in the stage's environment by default."""
    last_launch: str | None = None
    """The name of the folder that stores the latest launch."""
    length: dict[str, float] = field(default_factory=dict)
    """The `max_steps` or the `epochs` to which `harness resume` has made every run longer, if it has."""
    tuned_key: str | None = None
    """The key that `tune` chose a value of."""
    draws: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    """The trials that TPE has drawn for each arm, which another version of Optuna might draw differently."""
    _taken_folders: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    @classmethod
    def open(cls, root: Path, *, may_be_new: bool = False) -> Self:
        """Reads the manifest in a sweep directory. With `may_be_new`, returns an empty one if there is none yet."""
        manifest = cls(root.resolve())
        if not manifest.file.exists():
            holds_run = RunFolder(root).holds_run()
            if may_be_new and not holds_run and not root.is_file():
                return manifest
            content = "a single run" if holds_run else "no sweep"
            wanted = "another directory" if may_be_new else "a sweep directory"
            raise UserError(f"{root} holds {content}. Name {wanted}.")
        try:
            stored = json.loads(manifest.file.read_text(encoding="utf-8"))
            check_format(stored, root)
            # The first release stored none of these.
            stored.setdefault("skips_experts", True)
            stored.setdefault("scores_single_turns", True)
            stored.setdefault("has_former_learning_rates", True)
            stored.setdefault("has_former_defaults", True)
            stored.setdefault("submitters", [manifest.file.stat().st_uid] if stored.get("uses_slurm") else [])
            members = {identity: ManifestEntry(**entry) for identity, entry in stored["members"].items()}
            return cls(manifest.root, members, **{key: stored[key] for key in STORED_FIELDS if key in stored})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{manifest.file} is damaged ({error}). Delete it, and launch the sweep again.") from None

    def save(self) -> None:
        """Writes the manifest atomically, with a new `version`."""
        members = {identity: vars(entry) for identity, entry in self.members.items()}
        self.version = uuid.uuid4().hex
        stored = {key: getattr(self, key) for key in STORED_FIELDS}
        write_text(self.file, json.dumps({"format": FORMAT, "members": members, **stored}))

    @property
    def state_dir(self) -> Path:
        """The hidden folder with the manifest, the job logs and the code snapshots."""
        return self.root / SWEEP_FOLDER

    @property
    def file(self) -> Path:
        return self.state_dir / "ledger.json"

    @property
    def lock_file(self) -> Path:
        """The lock that is held while runs are being submitted, or are running locally."""
        return self.state_dir / "lock"

    @property
    def replaced_dir(self) -> Path:
        """Holds the old folders of the runs that were repeated."""
        return self.root / "replaced"

    @property
    def jobs_dir(self) -> Path:
        return self.state_dir / "jobs"

    @property
    def launches_dir(self) -> Path:
        return self.state_dir / "waves"

    @property
    def snapshots_dir(self) -> Path:
        return self.state_dir / "code"

    def register(self, identity: str, entry: ManifestEntry) -> ManifestEntry:
        """Adds a run to the latest launch, and returns its entry. A known run keeps its folder and its job."""
        if identity not in self.members:
            self._make_folder_unique(identity, entry)
        known = self.members.setdefault(identity, entry)
        own_values = {key: value for key, value in known.values.items() if ":" not in key}
        known.values = own_values | entry.values
        known.arms = entry.arms
        known.seeds = entry.seeds
        known.cell_name = entry.cell_name
        known.step = entry.step
        known.role = entry.role
        known.launch = LATEST
        return known

    def _make_folder_unique(self, identity: str, entry: ManifestEntry) -> None:
        """Appends the run's hash to its name, if `hydra.sweep.subdir` gave it the folder of another run."""
        if entry.name.endswith(identity[:8]):
            return
        if not self._taken_folders:
            self._taken_folders = {each.name for each in self.members.values()}
        if entry.name in self._taken_folders:
            entry.name += f"-{identity[:8]}"
        self._taken_folders.add(entry.name)

    def run(self, entry: ManifestEntry) -> RunFolder:
        """Returns the folder of a run."""
        return RunFolder(self.root / entry.name)

    def failure_file(self, entry: ManifestEntry, launched: float) -> Path:
        """Returns the file that says why an attempt failed. It covers failures before the run's folder exists."""
        return self.state_dir / "failures" / f"{entry.name}-{launched}"

    def job_log(self, entry: ManifestEntry) -> Path:
        """Returns the file with the output of the run's latest job."""
        return self.jobs_dir / (f"{entry.name}.log" if entry.job == LOCAL else f"{entry.job}_0_log.out")
