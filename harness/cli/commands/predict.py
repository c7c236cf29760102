"""`harness predict` writes each row of a file back with what a model makes of it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from harness.cli.commands.chat import GREEDY_BELOW
from harness.cli.parser import CommandParser
from harness.core.errors import UserError
from harness.core.settings.override_text import quote
from harness.core.settings.sampler import SamplerSettings
from harness.data.settings import PARSING_KEYS
from harness.settings.composition.composer import Composer
from harness.settings.composition.overrides import Override
from harness.sweeps.launchers.single import run_locally

ENTRY_POINT = "harness.inference.prediction.job:predict"
DATA_KEYS = {*PARSING_KEYS, "max_examples", "cache_dir", "image_folder", "split", "subset", "revision"}
OTHER_KEYS = ("engine", "engine.device", "engine.processes", "engine.offload", "train.precision", "model.fast_path")


def run(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    composer = Composer(config_dirs=options.config_dir)
    _check_keys(composer.parse_single(options.overrides))
    overrides = [*options.overrides, f"data.path={quote(options.file)}", "logger=none", "cluster=local"]
    return run_locally(
        composer.settings(composer.parse_single(overrides)),
        ENTRY_POINT,
        out=str(options.out.expanduser().absolute()),
        model={"name": options.run, "trust_remote_code": options.trust_remote_code, "bases": options.base},
        sampling=_describe_sampling(options),
        seed=options.seed,
    )


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = CommandParser("predict", "Write each row of a file back with a model's completion, score or embedding.")
    parser.add_model_arguments()
    parser.add_argument("file", metavar="FILE", help="the rows, as anything that data.path takes")
    parser.add_argument(
        "overrides", nargs="*", help="KEY=VALUE, for how the file is read, and for the engine and the sampler"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="OUT", help="the JSON Lines file to write")
    parser.add_argument("-n", type=int, default=1, metavar="N", help="completions for each row (default: 1)")
    parser.add_argument(
        "--max-new-tokens", type=int, default=512, metavar="N", help="the most tokens in a completion (default: 512)"
    )
    parser.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help="the sampling temperature; 0 decodes greedily (default: 0, or 1 with -n, --top-p or --top-k)",
    )
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="the mass for nucleus sampling")
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--seed", type=int, default=0, help="the random seed for sampling (default: 0)")
    parser.add_argument(
        "--batch-size", type=int, default=64, metavar="N", help="completions that a GPU samples at once (default: 64)"
    )
    options = parser.parse_intermixed_args(arguments)
    if min(options.n, options.max_new_tokens, options.batch_size) < 1 or min(options.top_k, options.seed) < 0:
        parser.error("-n, --max-new-tokens and --batch-size must be positive, and --top-k and --seed not negative")
    if not 0 <= (options.temperature or 0) < float("inf") or not 0 < options.top_p <= 1:
        parser.error("--temperature must be at least 0, and --top-p above 0 and at most 1")
    if options.temperature == 0 and _asks_for_sampling(options):
        parser.error("--temperature 0 decodes greedily, so -n, --top-p and --top-k have no effect")
    if options.out.suffix.lower() != ".jsonl":
        parser.error("--out takes a file name that ends in .jsonl")
    return options


def _asks_for_sampling(options: argparse.Namespace) -> bool:
    return bool(options.n > 1 or options.top_p < 1 or options.top_k)


def _describe_sampling(options: argparse.Namespace) -> dict[str, float]:
    """Returns the fields of a `SamplingSpec`."""
    temperature = float(_asks_for_sampling(options)) if options.temperature is None else options.temperature
    sizes = {
        "max_new_tokens": options.max_new_tokens,
        "completions_per_prompt": options.n,
        "batch_size": options.batch_size,
    }
    if temperature < GREEDY_BELOW:
        return sizes | {"top_k": 1}
    return sizes | {"temperature": temperature, "top_k": options.top_k, "top_p": options.top_p}


def _check_keys(overrides: Sequence[Override]) -> None:
    for override in overrides:
        group, name, *_ = f"{override.key}.".split(".")
        is_of_sampler = group == "sampler" and name in ("", *SamplerSettings.hash_exempt)
        if not (is_of_sampler or override.key in OTHER_KEYS or (group == "data" and name in DATA_KEYS)):
            raise UserError(
                f"{override.key} does not apply to predictions. They take keys of data, engine and sampler."
            )
