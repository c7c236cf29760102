"""`harness export` writes a run's result in a form that other tools load."""

import argparse
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.cli.output import display_path
from harness.cli.parser import CommandParser
from harness.core.errors import Interrupted, UserError, first_line
from harness.storage.atomic import TEMP_PREFIX

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def run(arguments: Sequence[str]) -> int:
    parser = CommandParser("export", "Export a run's result as a folder that transformers or PEFT can load.")
    parser.add_model_arguments()
    parser.add_argument("out", nargs="?", metavar="OUT", help="the output folder, which must be new or empty")
    parser.add_argument("--push", metavar="REPO", help="upload the export to this repository on the Hub")
    parser.add_argument("--public", action="store_true", help="with --push: let everyone see it (default: private)")
    parser.add_argument("--merge", action="store_true", help="merge the adapter into its base model")
    parser.add_argument(
        "--dtype",
        choices=[*DTYPES, *DTYPES.values()],
        help="the dtype of a full or merged model (default: one that loses no precision)",
    )
    options = parser.parse_intermixed_args(arguments)
    if not options.out and not options.push:
        parser.error("name an output folder, or give --push REPO")
    if options.public and not options.push:
        parser.error("--public requires --push")
    destination = _resolve_output_folder(options.out) if options.out else None
    previous_handler = signal.signal(signal.SIGTERM, _raise_interrupted)  # so that temporary files are removed
    try:
        if destination:
            _export(options, destination)
        else:  # a model may be too large for the system's temporary folder
            with tempfile.TemporaryDirectory(prefix=TEMP_PREFIX, dir=Path.cwd()) as folder:
                _export(options, Path(folder) / "export")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def _export(options: argparse.Namespace, destination: Path) -> None:
    import torch

    from harness.export.exporter import export_model
    from harness.export.hub_upload import HubUpload
    from harness.export.loading_snippet import needs_custom_class
    from harness.inference.trained_model import TrainedModel

    dtype = getattr(torch, DTYPES.get(options.dtype, options.dtype)) if options.dtype else None
    upload = HubUpload(options.push, is_public=options.public) if options.push else None
    trained = TrainedModel.open(options.run, options.trust_remote_code, options.base, options.config_dir)
    if upload:
        upload.check(trained, merge=options.merge)
    name = upload.repository if upload else None
    result = export_model(trained, destination, merge=options.merge, dtype=dtype, name=name)
    kind = "adapter" if result.is_adapter else "model"
    if options.out:
        print(f"The {kind} is in {display_path(destination)}, with its model card in README.md.", flush=True)
    if upload:
        print(f"The {kind} is at {upload.upload(destination)}, which is {'public' if options.public else 'private'}.")
    if needs_custom_class(destination):
        print("transformers has no class for this architecture. Load it with harness.api.load.")
    if trained.source.embedding:
        outputs = "embeddings, scaled to entries of about 1,"
    else:
        outputs = "scores" if trained.is_reward_model else "log-probabilities"
    if result.gap is not None:
        print(f"On a probe input, its {outputs} are within {result.gap:.1e} of those of the source model.")
    if result.reload_error is not None:
        print(f"The source model's {outputs} are within {result.reload_error:.1e} of those recorded in training.")


def _resolve_output_folder(name: str) -> Path:
    try:
        folder = Path(name).expanduser().resolve()
        is_taken = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    except (OSError, RuntimeError) as error:
        raise UserError(f"OUT is not a usable path ({first_line(error)[:200]}). Name another.") from None
    if is_taken:
        raise UserError(f"{display_path(folder)} exists, and an export never overwrites files. Name a new folder.")
    return folder


def _raise_interrupted(number: int, frame: object) -> None:
    raise Interrupted(number, "Stopped. Nothing was exported.")
