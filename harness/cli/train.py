"""`harness train`"""

import logging
from collections.abc import Sequence

from harness.cli.arguments import ConfigParser, path_override
from harness.cli.parser import command_line, shown
from harness.config.cluster import LocalSettings
from harness.config.settings import Settings
from harness.config.stages import StageSettings
from harness.errors import Interrupted
from harness.storage.run_folder import RunFolder
from harness.studies.single import run_here, with_folder

log = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> int:
    parser = ConfigParser("train", "Fine-tune a model, as in: python train.py method=lora stage=dpo", sweeps=True)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over the values given with commas")
    options, composer = parser.read(arguments)
    if parser.answered(options, composer):
        return 0
    if not options.multirun:
        settings = composer.settings(composer.parse_single(options.overrides))
        if isinstance(settings.cluster, LocalSettings):
            if options.dry_run or options.rerun or settings.cluster.max_parallel:
                parser.error("--dry-run, --rerun and cluster.max_parallel are for sweeps; add -m")
            return _train(with_folder(settings), arguments)
    from harness.cli.sweep import launch
    from harness.studies.grid import grid_of_command

    return launch([grid_of_command(composer, options.overrides, use_config=options.multirun)], composer, options)


def _train(settings: Settings, arguments: Sequence[str]) -> int:
    folder = RunFolder.of(settings)
    try:
        status = run_here(settings)
    except Interrupted as stop:
        raise Interrupted(stop.signal_number, f"{stop} {_how_to_continue(folder, arguments)}".lstrip()) from None
    if status == 0:
        log.info(_what_next(folder, settings.stage))
    return status


def _how_to_continue(folder: RunFolder, arguments: Sequence[str]) -> str:
    kept = [word for word in arguments if not word.lstrip("+").startswith(("run.dir=", "run.resume="))]
    steps = folder.checkpoint_steps()
    saved = f"Step {steps[-1]} is saved." if steps else "No step was trained yet."
    return f"{saved} To continue:\n  {command_line('train', [*kept, path_override('run.dir', folder.path)])}"


def _what_next(folder: RunFolder, stage: StageSettings) -> str:
    model = shown(folder.model)
    is_adapter = (folder.model / "adapter_config.json").exists()
    library = "peft.AutoPeft" if is_adapter else "transformers.Auto"
    if stage.embeds:
        further = ["stage=embed", path_override("model.name", folder.path), "data.path=FILE"]
        steps = {
            "Load it": f"sentence_transformers.SentenceTransformer({model!r})",
            "Train it further": command_line("train", further),
        }
    elif stage.head == "score":
        steps = {
            "Load it": f"{library}ModelForSequenceClassification.from_pretrained({model!r}, num_labels=1)",
            "Learn from it": command_line("train", ["stage=ppo", path_override("stage.reward_model", folder.path)]),
        }
    else:
        sees = any(folder.model.glob("*processor_config.json"))
        loader = "model, processor = harness.api.load" if sees else f"{library}ModelForCausalLM.from_pretrained"
        steps = {
            "Load it": f"{loader}({model!r})",
            "Talk to it": command_line("chat", [shown(folder.path), *["--image", "FILE"] * sees]),
            "Train it further": command_line("train", [path_override("model.name", folder.path), "data.path=FILE"]),
        }
    opening = f"Done. The {'adapter' if is_adapter else 'model'} is in {model}, and its curves in plots/ beside it."
    return "\n".join([opening, *(f"  {purpose + ':':<18}{command}" for purpose, command in steps.items())])
