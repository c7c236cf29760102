"""What plug-ins and notebooks import. Importing it needs no torch."""

from harness.config.methods import MethodSettings
from harness.config.registry import register
from harness.config.stages import RowView, StageSettings
from harness.contracts import Example, Method, Outputs, ParameterPlan, Stage, Terms, Tokens, Update
from harness.errors import UserError

__all__ = [
    "Example",
    "Method",
    "MethodSettings",
    "Outputs",
    "ParameterPlan",
    "RowView",
    "Stage",
    "StageSettings",
    "Terms",
    "Tokens",
    "Update",
    "UserError",
    "register",
]
