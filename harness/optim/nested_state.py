"""Stores optimizer state that holds lists, dicts or objects as tensors and JSON, so that it needs no pickle."""

import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np
from pydantic import JsonValue
from torch import Tensor

from harness.core.errors import UserError
from harness.core.user_code import MODULE_PREFIX

TENSOR_MARK = "#"
"""The tensors inside the slot `NAME` are stored as the slots `NAME#0`, `NAME#1` and so on."""
SEQUENCES = {"list": list, "tuple": tuple}


@dataclass(frozen=True)
class StateCodec:
    """Converts between slots of any nesting and flat ones, whose values are tensors or JSON."""

    module: str = ""
    """The optimizer's module. Only objects from its own package are stored, and restoring one runs none of its code."""

    def flatten(self, slots: Mapping[str, object]) -> dict[str, object]:
        """Returns flat slots. A tensor, a number or a text stays as it is."""
        flat: dict[str, object] = {}
        for slot, value in slots.items():
            tensors: list[Tensor] = []
            flat[slot] = value if isinstance(value, Tensor) else self._encode(value, tensors)
            flat |= {f"{slot}{TENSOR_MARK}{index}": tensor for index, tensor in enumerate(tensors)}
        return flat

    def unflatten(self, flat: Mapping[str, object]) -> dict[str, object]:
        """Undoes `flatten`."""
        return {slot: self._decode(value, slot, flat) for slot, value in flat.items() if TENSOR_MARK not in slot}

    def can_store(self, value: object) -> bool:
        try:
            self._encode(value, [])
        except UserError:
            return False
        return True

    def _encode(self, value: object, tensors: list[Tensor]) -> JsonValue:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or (isinstance(value, bool | int | float | str) and not isinstance(value, Enum)):
            return value
        if isinstance(value, Tensor):
            tensors.append(value.clone())  # two slots may share one, and safetensors rejects that
            return {"kind": "tensor", "index": len(tensors) - 1}
        if type(value) in (list, tuple, deque):
            assert isinstance(value, list | tuple | deque)
            items = [self._encode(item, tensors) for item in value]
            return {"kind": type(value).__name__, "items": items, "maxlen": getattr(value, "maxlen", None)}
        if type(value) is dict:
            return {"kind": "dict", "items": [self._encode(pair, tensors) for pair in value.items()]}
        name = type(value).__qualname__
        if isinstance(value, Enum) or self._find_class(type(value).__module__, name) is not type(value):
            raise UserError(f"The optimizer's state holds a {name}, which cannot be saved without pickle.")
        return {"kind": "object", "class": [type(value).__module__, name], "vars": self._encode(vars(value), tensors)}

    def _decode(self, value: object, slot: str, flat: Mapping[str, object]) -> object:
        if not isinstance(value, dict):
            return value
        if value["kind"] == "tensor":
            return flat[f"{slot}{TENSOR_MARK}{value['index']}"]
        if value["kind"] == "object":
            found = self._find_class(*value["class"])
            if found is None:
                raise UserError(f"The checkpoint holds a {value['class'][1]}, which the optimizer's package lacks.")
            instance: object = object.__new__(found)
            vars(instance).update(self._decode(value["vars"], slot, flat))  # type: ignore[call-overload]
            return instance
        items = [self._decode(item, slot, flat) for item in value["items"]]
        if value["kind"] == "dict":
            return dict(items)  # type: ignore[arg-type]
        return deque(items, value["maxlen"]) if value["kind"] == "deque" else SEQUENCES[value["kind"]](items)

    def _find_class(self, module: str, name: str) -> type | None:
        """Returns a class that the optimizer's package defines in a module that is imported already."""
        if module.startswith(MODULE_PREFIX) and self.module.startswith(MODULE_PREFIX):
            module = self.module  # the name of a user's module changes with every edit
        if not self.module or module.partition(".")[0] != self.module.partition(".")[0]:
            return None
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        return found if isinstance(found, type) and found.__module__ == module else None
