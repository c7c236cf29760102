"""`harness export`"""

from collections.abc import Sequence
from pathlib import Path

from harness.cli.parser import Parser, shown
from harness.errors import UserError

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def run(arguments: Sequence[str]) -> int:
    parser = Parser("export", "Write a run's result as a folder that plain transformers or PEFT loads.")
    parser.add_run()
    parser.add_argument("out", type=Path, metavar="OUT", help="a folder that is new, or empty")
    parser.add_argument("--merge", action="store_true", help="merge the adapter into its base")
    parser.add_argument(
        "--dtype", choices=[*DTYPES, *DTYPES.values()], help="of a whole model (default: one that rounds nothing)"
    )
    options = parser.parse_args(arguments)
    destination = options.out.expanduser().resolve()
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise UserError(f"{shown(destination)} exists, and an export writes over nothing. Name a new folder.")
    import torch

    from harness.results.exporting import export
    from harness.results.trained import Trained

    dtype = options.dtype and getattr(torch, DTYPES.get(options.dtype, options.dtype))
    result = export(Trained.open(options.run, options.trust_remote_code), destination, merge=options.merge, dtype=dtype)
    print(f"The {'adapter' if result.is_adapter else 'model'} is in {shown(destination)}, with its card in README.md.")
    if result.gap is not None:
        print(f"On a probe sentence, its log-probabilities are within {result.gap:.1e} of the trained model's.")
    return 0
