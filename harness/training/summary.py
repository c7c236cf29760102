"""The few lines that say what is about to be trained."""

from collections.abc import Iterator

from harness.data.dataset import Dataset
from harness.engines.ranks import Ranks
from harness.models.policy import Policy
from harness.training.inputs import Inputs
from harness.training.provenance import device_name

ROLE_WORDS = {"train": "to train on", "eval": "to validate on", "test": "to test on"}


def summary_lines(inputs: Inputs, policy: Policy, ranks: Ranks) -> list[str]:
    settings, source = inputs.settings, policy.source
    total = sum(parameter.numel() for parameter in policy.parameters())
    trainable = sum(parameter.numel() for _, parameter in policy.trainable_parameters())
    epochs = inputs.total_steps / inputs.batches.steps_per_epoch
    rows = [
        ("model", " + ".join([source.base.name, *(patch.repository.name for patch in source.patches)])),
        ("method", f"{settings.method.name}: {trainable:,} of {total:,} parameters train ({trainable / total:.2%})"),
        *(("data", line) for line in data_lines(inputs.dataset)),
        (
            "steps",
            f"{inputs.total_steps:,} of {settings.stage.name} ({epochs:.3g} epochs, batch {settings.train.batch_size}), "
            f"{settings.optimizer.name} at {settings.optimizer.lr:g}, {settings.schedule.name}",
        ),
        (
            "device",
            f"{ranks.size} x {device_name(ranks.device)}, {settings.train.precision}, engine {settings.engine.name}",
        ),
        ("run", str(settings.run.dir)),
    ]
    return [f"{label:<7} {text}" for label, text in rows]


def data_lines(dataset: Dataset) -> Iterator[str]:
    for origin, table in dataset.tables:
        report = table.report
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in report["dropped"].items())
        dropped = f"{sum(report['dropped'].values()):,} dropped" + (f" ({reasons})" if reasons else "")
        yield f"{origin.located.name}: {report['kept']:,} rows kept ({report['cut']:,} cut), {dropped}"
    yield ", ".join(f"{dataset.size(role):,} {words}" for role, words in ROLE_WORDS.items() if dataset.size(role))
