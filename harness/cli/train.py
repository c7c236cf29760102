"""`harness train`"""

import uuid
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from harness.cli.arguments import ConfigParser, command_line, path_override, shown
from harness.config.settings import Settings
from harness.errors import Interrupted, UserError
from harness.storage.run_folder import RunFolder


def run(arguments: Sequence[str]) -> int:
    parser = ConfigParser("train", "Fine-tune a model, as in: python train.py method=lora stage=dpo")
    options, composer = parser.read(arguments)
    if parser.answered(options, composer):
        return 0
    return run_here(composer.settings(composer.parse_single(options.overrides)), arguments)


def run_here(settings: Settings, arguments: Sequence[str]) -> int:
    settings = _with_folder(settings)
    folder = RunFolder.of(settings)
    from harness.training.run import train  # torch takes seconds to import, so a config error comes first

    try:
        train(settings)
    except Interrupted as stop:
        raise Interrupted(stop.signal_number, f"{stop} {_how_to_continue(folder, arguments)}") from None
    print(_what_next(settings, folder))
    return 0


def _with_folder(settings: Settings) -> Settings:
    if settings.run.dir:
        return settings
    if settings.run.resume == "must":
        raise UserError("run.resume=must needs the run's folder. Set run.dir.")
    # The last part keeps two launches in one second apart.
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{settings.stage.name}-{settings.method.name}-{uuid.uuid4().hex[:4]}"
    return settings.changed("run", dir=str(Path.cwd() / "runs" / name))


def _how_to_continue(folder: RunFolder, arguments: Sequence[str]) -> str:
    kept = [word for word in arguments if not word.lstrip("+").startswith(("run.dir=", "run.resume="))]
    steps = folder.checkpoint_steps()
    saved = f"Step {steps[-1]} is saved." if steps else "No step was trained yet."
    return f"{saved} To continue:\n  {command_line('train', [*kept, path_override('run.dir', folder.path)])}"


def _what_next(settings: Settings, folder: RunFolder) -> str:
    model = shown(folder.model)
    is_adapter = (folder.model / "adapter_config.json").exists()
    loader = "peft.AutoPeftModelForCausalLM" if is_adapter else "transformers.AutoModelForCausalLM"
    further = command_line("train", [path_override("model.name", folder.path), "data.path=FILE"])
    return (
        f"Done. The {'adapter' if is_adapter else 'model'} is in {model}, and its curves in plots/ beside it.\n"
        f"  Load it:          {loader}.from_pretrained({model!r})\n"
        f"  Train it further: {further}"
    )
