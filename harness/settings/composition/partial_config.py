"""Completes a primary config that does not choose every group, with the built-in defaults."""

from pathlib import Path

from hydra.core.config_store import ConfigStore

from harness.core.settings.base import package_resource
from harness.settings.composition.yaml_files import read_mapping

COMPLETED_PREFIX = "completed:"


def complete_config(name: str, file: Path) -> tuple[str, set[str]]:
    """Returns the name under which Hydra finds the completed config, and the groups that were added to it.

    The file's own keys apply over the added groups, and an experiment applies over those.
    """
    values = read_mapping(file)
    own = values.get("defaults") or []
    if not isinstance(own, list) or {"config", "/config"} & {each for each in own if isinstance(each, str)}:
        return name, set()
    chosen = {str(key).lstrip("/") for entry in own if isinstance(entry, dict) for key in entry}
    built_in = read_mapping(package_resource("conf") / "config.yaml")["defaults"]
    added = [entry for entry in built_in if isinstance(entry, dict) and chosen.isdisjoint(entry)]
    if not added:
        return name, set()
    overriding = [entry for entry in own if isinstance(entry, dict) and any("override " in str(key) for key in entry)]
    defaults: list[object] = [entry for entry in added if "experiment" not in entry]
    defaults += [entry for entry in own if entry not in overriding]
    defaults += [] if "_self_" in own else ["_self_"]
    defaults += [*(entry for entry in added if "experiment" in entry), *overriding]
    # `method: dora` chooses, as `method=dora` does on the command line.
    named = {group: values.pop(group) for entry in added for group in entry if isinstance(values.get(group), str)}
    for entry in added:
        entry |= {group: named[group] for group in entry if group in named}
    ConfigStore.instance().store(COMPLETED_PREFIX + name, values | {"defaults": defaults})
    return COMPLETED_PREFIX + name, {group for entry in added for group in entry}
