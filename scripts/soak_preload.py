"""What the process from which scripts/soak.py forks its runs does first, so that kills hit the work of a run."""

import gc
from importlib import import_module

from harness.settings.composition.composer import Composer
from soak import CASES, COMMON

LIBRARIES = ["peft", "bitsandbytes", "deepspeed", "pandas", "matplotlib.figure", "torch.distributed.fsdp"]

for name in [*LIBRARIES, "harness.cli.commands.train", "harness.training.run", "harness.training.memory.fit"]:
    import_module(name)
composer = Composer()
for _, case in CASES:
    composer.values(composer.parse_single(f"{COMMON} {case}".split()))  # the composed files stay cached
gc.freeze()  # or each run would walk, and so copy, all that the libraries hold
