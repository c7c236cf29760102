"""Sweeps with made-up metrics, for reports of any size."""

import json
from pathlib import Path

from harness.storage.example_files import ExampleFiles
from harness.storage.run_folder import FORMAT, RunFolder, write_jsonl
from harness.sweeps.manifest import ManifestEntry, SweepManifest


class FakeSweep:
    """A sweep directory whose runs have records and metrics, but were never trained."""

    def __init__(self, root="root"):
        self.manifest = SweepManifest(Path(root).absolute())

    def add(self, arm, values, seed, validation=1.0, test=1.0, *, role="", metrics=None, **record):
        name = f"member-{len(self.manifest.members)}"
        cell = repr((arm, values))
        self.manifest.members[name] = ManifestEntry(
            name, [arm] if arm else [], cell, values | {"seed": seed}, [seed], role=role
        )
        lines = [{"step": step, "eval/loss": validation + (3 - step) / 4, "train/loss": 4 - step} for step in range(4)]
        costs = {"perf/device_hours": 0.5 + seed / 9, "perf/peak_memory_gib": 2 + len(arm or "")}
        metrics = lines[-1] | costs | {"test/loss": test} | (metrics or {})
        facts = {"format": FORMAT, "status": "finished", "total_steps": 3, "parameters": {"trainable": 1000}}
        folder = self.manifest.root / name
        folder.mkdir(parents=True)
        (folder / "run.json").write_text(json.dumps(facts | {"metrics": metrics} | record))
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return RunFolder(folder)

    def add_scored(self, arm, seed, right, columns, *, units=None, **more):
        """Adds a run with the accuracy of each test example, and a completion that names its arm."""
        run = self.add(arm, {"method": arm}, seed, metrics={"test/accuracy": sum(right) / len(right)}, **more)
        files = ExampleFiles(run)
        ids = [str(index) for index in range(len(right))]
        described = (
            {"id": key, "source": "data", "unit": str(unit), "prompt": f"<b>{key}", "target": "yes", "columns": own}
            for key, unit, own in zip(ids, units or ids, columns, strict=True)
        )
        step = run.read_record()["total_steps"]
        files.write_descriptions("test", described)
        files.write_results(
            "test", step, {key: {"accuracy": (float(each), 1)} for key, each in zip(ids, right, strict=True)}
        )
        write_jsonl(files.predictions_file("test", step), [{"id": key, "reply": f"{arm} says {key}"} for key in ids])

    def saved(self):
        self.manifest.save()
        return self.manifest.root


def write_fake_grid(arms, rates, seeds=3, root="root"):
    sweep = FakeSweep(root)
    for place, arm in enumerate(arms):
        for index in range(rates):
            for seed in range(seeds):
                loss = 1 + place / 20 + (index / rates - 0.4) ** 2 + (seed * 7 + index * 3 + place) % 5 / 100
                sweep.add(
                    arm, {"optimizer.lr": float(f"{1e-5 * 100 ** (index / rates):.3g}")}, seed, loss, loss + seed / 9
                )
    return sweep.saved()
