"""The run spec for `harness eval`, which needs the run's result and as few of its other inputs as possible."""

from dataclasses import replace

from harness.core.errors import UserError
from harness.methods.settings import FullSettings
from harness.models.io.sources import ModelSource
from harness.models.settings import NEW_TOKENIZERS, ModelSettings
from harness.settings.aggregate import Settings
from harness.storage.run_folder import JsonObject
from harness.training.setup.run_spec import RunSpec, load_run_spec

FORWARD_KEYS = ("trust_remote_code", "fast_path", "attention", "router_loss")
"""The `model` keys that still apply to a saved result."""


def load_eval_spec(settings: Settings, result: ModelSource, record: JsonObject | None) -> RunSpec:
    """Returns the spec that evaluates `result`, the run's saved model. `record` is its `run.json`, if any."""
    settings = replace(settings.changed("train", max_steps=record["total_steps"] if record else 0), callbacks=())
    compared_models = list(settings.stage.requirements().named_aux_models)
    if _needs_initial_policy(settings):
        compared_models.append("model")
        spec = load_run_spec(_with_saved_tokenizer(settings), to_train=False)
    else:
        kept = {key: getattr(settings.model, key) for key in FORWARD_KEYS}
        model = ModelSettings(name=result.repositories[-1].name, **kept)
        settings = replace(settings, model=model, method=FullSettings(name="full"))
        spec = load_run_spec(settings, to_train=False, model=result)
    description = spec.describe()
    for name in compared_models:
        if record and description[name]["fingerprint"] != record[name]["fingerprint"]:
            label = "the model that it started from" if name == "model" else f"its {name.replace('_', ' ')}"
            raise UserError(
                f"{settings.run.dir} is measured against {label}, and {description[name]['name']} has changed "
                "since. Name the one that it was trained with in --base."
            )
    return spec


def _needs_initial_policy(settings: Settings) -> bool:
    specs = settings.stage.requirements().aux_models.values()
    return any(spec.name is None and spec.is_evaluated_with for spec in specs)


def _with_saved_tokenizer(settings: Settings) -> Settings:
    """Uses the result's tokenizer and template: other data would train another, and the template's file may be gone."""
    saved = settings.run.folder.model
    if settings.model.tokenizer in NEW_TOKENIZERS:
        settings = settings.changed("model", tokenizer=str(saved), vocab_size=None)
    if settings.model.template_file and (saved / "chat_template.jinja").exists():
        settings = settings.changed("model", chat_template=str(saved / "chat_template.jinja"))
    return settings
