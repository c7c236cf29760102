"""Renders docs/reference/api.md from the signatures and docstrings of `harness.api`.

scripts/write_reference.py writes it. Whatever the page shows is promised to users, so `SECTIONS` names each member.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import api
from harness.core import environment, method, stage, types
from harness.core.definitions import Definition, read_definitions
from harness.core.settings import base, capabilities
from source_text import find_member, join_blocks, to_one_line

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "api.md"
OPENING = """# Python API

`harness.api` is the one module that notebooks and plug-ins import. What this page shows keeps working in later
versions, and anything else in the package may change. [Plug-ins](../guides/plugins.md) explains how the classes work
together. `scripts/write_reference.py` generates this page from the docstrings.
"""
MAX_SIGNATURE_WIDTH = 80
CONSTANT_MODULES = (capabilities, types, base)
RECEIVED_CLASSES = {
    "StageContext": stage.StageContext,
    "Turn": environment.Turn,
    "Calibration": method.Calibration,
    "UpdateTensors": method.UpdateTensors,
}
"""The classes whose instances a plug-in is given, but which it does not import."""


class Section(NamedTuple):
    """A part of the page."""

    title: str
    introduction: str
    members: dict[str, str]
    """The names in the section. A class has the names of the members that are shown, separated by spaces."""


SECTIONS = (
    Section(
        "Training and reading runs",
        'An override is a string as on the command line, such as `"optimizer.lr=1e-4"`, a list of such strings, or a '
        'mapping such as `{"optimizer.lr": 1e-4}`. `config` and `config_dirs` are `--config-name` and `--config-dir`.',
        {
            "train": "",
            "sweep": "",
            "results": "",
            "report": "",
            "load": "",
            "Run": "config record metrics history predictions",
            "UserError": "",
            "RunError": "",
        },
    ),
    Section(
        "Registering a plug-in",
        "A settings class is a pydantic model. Each of its annotated fields becomes a key.",
        {"register": "", "preference_loss": "", "Location": ""},
    ),
    Section(
        "Methods",
        "Most hooks receive the `policy`, which is the model that is trained. `policy.lm` is the transformers model, "
        "and `policy.blocks()` returns its layers.",
        {
            "Method": "check follow calibrate adapt initialise start plan phase before_step before_update after_update "
            "after_step state restore save load merge",
            "Calibration": "examples device dtype",
            "UpdateTensors": "read_weight read_gradient write_weight write_gradient",
            "MethodSettings": "implementation default_lr_scale leaves_base_unchanged needs offers verify_overrides",
            "Lora": "",
            "LoraSettings": "",
            "ParameterPlan": "decays lr_multiplier peak_rate subspace eager",
            "Subspace": "project apply restarts",
            "Phase": "number frozen_names keeps_optimizer_state",
            "Course": "total_steps peak_rate rate steps_in epochs_at first_step get_epoch",
            "Unfreezer": "thaws",
            "Thaw": "modules step lr_multiplier",
        },
    ),
    Section(
        "Capabilities",
        "A method's settings return these constants from `needs` and `offers`. A run is rejected if one part needs a "
        "capability that no other part offers.",
        dict.fromkeys(("WHOLE_GRADIENTS", "PHASES", "ONE_PROCESS", "UNSCALED_LOSS", "FROZEN_BASE", "EVERY_WEIGHT"), ""),
    ),
    Section(
        "Stages",
        "A stage has its settings as `self.settings`, and a `StageContext` as `self.services`.",
        {
            "Stage": "objective updates evaluate summarise state restore",
            "StageSettings": "implementation default_lr headline_metric view requirements aux_model",
            "ReferenceSettings": "uses_reference",
            "DpoSettings": "",
            "StageRequirements": "data head aux_models sampling allows_dropout",
            "RowView": "kind supervise",
            "StageContext": "tokenizer step total_steps role random reference_log_probs outputs generate once report "
            "record",
            "Update": "examples terms count coupled wants",
            "Example": "sequences fields groups id target_count",
            "Tokens": "",
            "Wants": "log_probs values entropy temperature token_functions token_metrics aux_models",
            "Logits": "logits log_probs",
            "Outputs": "",
            "Terms": "",
        },
    ),
    Section(
        "Sampling and environments",
        "See [Reinforcement learning](../guides/reinforcement.md) for rewards, and [Agents](../guides/agents.md) "
        "for environments.",
        {
            "RolloutStage": "rollout",
            "RolloutSettings": "",
            "GroupRolloutSettings": "",
            "Trajectory": "row group turns reward rewards is_scored sequences completion_ids sampler_log_probs "
            "to_example",
            "Turn": "prompt_ids ids text message finish_reason",
            "SamplingSpec": "max_new_tokens completions_per_prompt temperature top_k top_p",
            "Sample": "ids log_probs finish_reason",
            "Environment": "reset step close",
            "StepResult": "messages reward done metrics",
        },
    ),
    Section(
        "Loggers",
        "A logger has its settings as `self.settings`, and a `RunIdentity` as `self.run`.",
        {"RunLogger": "log log_samples summarise close", "LoggerSettings": "", "RunIdentity": "id folder config"},
    ),
    Section(
        "Callbacks",
        "The key `callbacks` names a subclass of `Callback`, which has a `CallbackContext` as `self.context`.",
        {
            "Callback": "on_train_begin on_step_begin on_pre_optimizer_step on_step_end on_evaluate on_log "
            "should_stop on_train_end state restore",
            "CallbackContext": "policy run_dir total_steps is_main weights gradients",
        },
    ),
)


def format_function(function: object) -> str:
    """Returns a function's signature with its types, and with one parameter on each line if it is long."""
    node = read_definitions(inspect.getmodule(function))[function.__name__].node
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        is_first_keyword = parameter.kind is parameter.KEYWORD_ONLY and not any("*" in text for text in parameters)
        if is_first_keyword:
            parameters.append("*")
        argument = next(each for each in ast.walk(node.args) if getattr(each, "arg", None) == parameter.name)
        star = "*" if parameter.kind is parameter.VAR_POSITIONAL else ""
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        parameters.append(f"{star}{parameter.name}: {format_type(argument.annotation)}{default}")
    ending = f") -> {format_type(node.returns)}"
    line = f"def {node.name}({', '.join(parameters)}{ending}"
    if len(line) <= MAX_SIGNATURE_WIDTH:
        return line
    return "\n".join([f"def {node.name}(", *(f"    {parameter}," for parameter in parameters), ending])


def format_type(node: ast.expr) -> str:
    """Returns an annotation, without the quotes of a forward reference."""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)


def format_member(name: str, definition: Definition) -> str:
    """Returns a list item for a field with its default, or for a method with its parameters."""
    node = definition.node
    if isinstance(node, ast.FunctionDef) and not node.decorator_list:
        arguments = ast.parse(ast.unparse(node)).body[0].args  # a copy
        del arguments.args[0]
        for argument in (*arguments.args, *arguments.kwonlyargs):
            argument.annotation = None
        name += f"({ast.unparse(arguments)})"
    elif isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Constant | ast.Tuple):
        name += f" = {ast.unparse(node.value)}"
    elif isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation).startswith("Callable["):
        parameter_types = node.annotation.slice.elts[0].elts
        name += f"({', '.join(map(ast.unparse, parameter_types))})"
    return f"- `{name}`: {to_one_line(definition.docstring)}"


def render_name(name: str, members: str) -> Iterator[str]:
    yield f"### {name}"
    value = RECEIVED_CLASSES.get(name) or getattr(api, name)
    if inspect.isfunction(value):
        yield f"```python\n{format_function(value)}\n```"
        yield inspect.getdoc(value)
    elif inspect.isclass(value):
        parents = [parent.__name__ for parent in value.__mro__[1:] if parent.__name__ in api.__all__]
        yield inspect.getdoc(value)
        if parents:
            yield f"It is a subclass of [`{parents[0]}`](#{parents[0].lower()})."
        yield "\n".join(format_member(member, find_member(value, member)) for member in members.split())
    else:
        yield find_constant(name).docstring


def find_constant(name: str) -> Definition:
    return next(read_definitions(module)[name] for module in CONSTANT_MODULES if name in read_definitions(module))


def render_page() -> str:
    blocks = [OPENING]
    for section in SECTIONS:
        blocks += [f"## {section.title}", textwrap.fill(section.introduction, 120, break_on_hyphens=False)]
        if all(name.isupper() for name in section.members):
            blocks.append("\n".join(format_member(name, find_constant(name)) for name in section.members))
        else:
            for name, members in section.members.items():
                blocks += render_name(name, members)
    return join_blocks(blocks)
