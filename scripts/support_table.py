"""Renders docs/reference/support.md from what the parts need and offer. scripts/write_reference.py writes it."""

import functools
from pathlib import Path

from harness.core.errors import UserError
from harness.core.settings.registry import get_choices
from harness.methods.lora.settings import REFUSED_FIELDS
from harness.models.adapters.peft_types import REFUSED_TYPES, SUPPORTED_TYPES
from harness.settings.composition.composer import Composer
from source_text import format_names, format_table, join_blocks

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "support.md"
OPENING = """# Support table

These tables show which methods and optimizers each [engine](../guides/engines.md) supports on two ranks. An
unsupported combination is rejected before any weights load, and the error names the nearest engine that works.
`scripts/write_reference.py` generates this page from what each part declares that it needs and offers.
"""
METHOD_NOTES = """
Layerwise GaLore and continual backpropagation run only in a single process. `method=connector` is `method=full` on a
part of a model, and has the same support. `scripts/test --full` runs every supported pair of a method and an engine on
two ranks under every stage, and compares the result with that of one process.
"""
PEFT_INTRODUCTION = """
`method=peft method.type=TYPE` takes these types, with the support of `method=vera`. The tests compare each with PEFT's
own forward pass and gradient. The factor multiplies the stage's default learning rate, and `method.trainable` chooses
the value of the size option.
"""
ENGINES = [name for name in get_choices("engine") if name != "auto"]
STAGES = list(get_choices("stage"))
# Keys that change what a method needs, or how it runs.
VARIANTS = [
    "method=qlora model.quantization.bits=8",
    "method=galore method.layerwise=true",
    "method=badam method.mode=ratio",
]
composer = functools.cache(Composer)


def list_method_rows() -> list[str]:
    return sorted(
        [*(f"method={name}" for name in composer().options("method") if name not in ("connector", "peft")), *VARIANTS]
    )


def list_optimizer_rows() -> list[str]:
    return [f"optimizer={name}" for name in composer().options("optimizer")]


@functools.cache
def find_rejection(row: str, stage: str, engine: str) -> str | None:
    """Returns the error for this combination on two ranks, or None if it is supported."""
    # Setting the keys, and not choosing files, spares Hydra hundreds of compositions.
    overrides = [*row.split(), f"stage.name={stage}", f"engine.name={engine}", "engine.processes=2"]
    try:
        composer().settings(composer().parse_single(overrides))
    except UserError as error:
        return str(error)
    return None


def render_cell(row: str, engine: str) -> str:
    stages = [stage for stage in STAGES if not find_rejection(row, stage, engine)]
    return "yes" if stages == STAGES else ", ".join(sorted(stages)) or "rejected"


def render_table(title: str, rows: list[str]) -> str:
    header = [title, *(f"`{engine}`" for engine in ENGINES)]
    return format_table(header, [[f"`{row}`", *(render_cell(row, engine) for engine in ENGINES)] for row in rows])


def render_peft_types() -> list[str]:
    supported = [
        [f"`{name}`", f"{facts.lr_scale:g}", f"`{facts.size_option}`" if facts.size_option else ""]
        for name, facts in SUPPORTED_TYPES.items()
    ]
    return [
        "## PEFT's adapter types",
        PEFT_INTRODUCTION,
        format_table(["Type", "Learning rate factor", "Size option"], supported),
        "The other types are rejected.",
        render_reasons("Type", REFUSED_TYPES),
        "`method=lora` takes every field of `LoraConfig` except these.",
        render_reasons("Field", REFUSED_FIELDS),
    ]


def render_reasons(title: str, reasons: dict[str, str]) -> str:
    rows = [
        [format_names(name for name in reasons if reasons[name] == reason), f"{reason[0].upper()}{reason[1:]}."]
        for reason in dict.fromkeys(reasons.values())
    ]
    return format_table([title, "Reason"], rows)


def render_page() -> str:
    legend = f"A yes holds for every stage: {format_names(sorted(STAGES))}."
    methods = ["## Methods", render_table("Method", list_method_rows()), METHOD_NOTES]
    optimizers = ["## Optimizers", render_table("Optimizer", list_optimizer_rows())]
    return join_blocks([OPENING, legend, *methods, *optimizers, *render_peft_types()])
