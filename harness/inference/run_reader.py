"""Reading a run folder from Python."""

from base64 import b64encode
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from harness.core.errors import UserError
from harness.storage.example_files import ExampleFiles
from harness.storage.run_folder import JsonObject, RunFolder
from harness.tracking.metrics import get_final_values

if TYPE_CHECKING:
    import pandas


class Run:
    """A view of a run folder. It rereads the folder on each access, so it can follow a run in progress."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._folder = RunFolder(self.path)
        self._folder.read_record()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        """A notebook shows the run's state, its metrics and its plots."""
        config = self.config
        facts = {
            "status": self.record["status"],
            "model": config["model"]["name"],
            "stage": config["stage"]["name"],
            "method": config["method"]["name"],
        }
        metrics = {name: f"{value:.5g}" for name, value in self.metrics.items() if not name.startswith("perf/")}
        rows = "".join(
            f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in (facts | metrics).items()
        )
        plots = "".join(map(_embed_image, sorted(self._folder.plots.glob("*.png"))))
        content = f"<b>{escape(str(self.path))}</b><table>{rows}</table>{plots}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    @property
    def config(self) -> JsonObject:
        """The run's settings."""
        return self._folder.read_config()

    @property
    def record(self) -> JsonObject:
        """The content of the run's `run.json`."""
        return self._folder.read_record()

    @property
    def metrics(self) -> dict[str, float]:
        """The final metrics or, while the run is in progress, the latest ones."""
        return dict(self.record["metrics"]) or get_final_values(self._folder.read_metrics())

    def history(self) -> "pandas.DataFrame":
        """Returns a pandas `DataFrame` with a row for each logged step."""
        import pandas

        return pandas.DataFrame(self._folder.read_metrics())

    def predictions(
        self, split: Literal["eval", "test"] | None = None, *, step: int | None = None, evaluation: int | None = None
    ) -> "pandas.DataFrame":
        """Returns a pandas `DataFrame` with a row for each test example, or else for each validation example.

        It has the example's `id`, `source`, `unit`, `prompt` and `target`, the other columns of its row, and each
        metric. A loss also has `loss:count`, its number of tokens. With `eval.metrics`, there is the `completion`.
        `step` chooses an earlier validation, and `evaluation` the result of a `harness eval`, counted from 1.
        """
        import pandas

        files = ExampleFiles(self._folder, evaluation)
        record = self.record
        if step is None:
            step = int(record["model_step" if "model_step" in record else "total_steps"])
        for name in [split] if split else ["test", "eval"]:
            if rows := _join_example_files(files, name, step):
                return pandas.DataFrame(rows)
        raise UserError(
            f"{self.path} has no {split or 'test or validation'} results for step {step}. Train with held-out data, or "
            "run `harness eval` and give evaluation=1."
        )


def _join_example_files(files: ExampleFiles, split: str, step: int) -> list[dict[str, object]]:
    predictions = files.read_predictions(split, step)
    results = files.read_results(split, step)
    if not results:  # an earlier release kept only the completions
        return [
            {
                "source": line["source"],
                "prompt": line["prompt"],
                "target": line["answer"],
                **line["scores"],
                **_get_completion(line),
            }
            for line in predictions
        ]
    completions = {line["id"]: _get_completion(line) for line in predictions}
    rows = []
    for example_id, description in files.read_descriptions(split).items():
        columns = description.pop("columns")
        own = dict(description)
        for metric, (total, count) in results.get(example_id, {}).items():
            own[metric] = total / count
            if metric == "loss":
                own["loss:count"] = count
        own |= completions.get(example_id, {})
        # A column of the data keeps its name, unless one of ours has it.
        taken = {*own, "completion", "cut_off"}
        rows.append(own | {f"data.{name}" if name in taken else name: value for name, value in columns.items()})
    return rows


def _get_completion(line: JsonObject) -> dict[str, object]:
    return {"completion": line["reply"], "cut_off": line.get("cut_off")}


def _embed_image(file: Path) -> str:
    source = f"data:image/png;base64,{b64encode(file.read_bytes()).decode()}"
    return f'<img width="420" alt="{escape(file.stem)}" src="{source}">'
