"""What `--info` prints about the composition of a config."""

from collections.abc import Callable, Iterator, Sequence

from hydra.core.default_element import DefaultsTreeNode, InputDefault

from harness.cli.output import print_table
from harness.core.settings.registry import get_choices
from harness.settings import plugins
from harness.settings.aggregate import GROUPS
from harness.settings.composition.composer import Composer
from harness.settings.composition.overrides import Override
from harness.settings.composition.partial_config import COMPLETED_PREFIX

TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def print_info(topic: str, composer: Composer, overrides: Sequence[Override], print_config: Callable[[], None]) -> None:
    """Prints one of the `TOPICS`, which are those of Hydra."""
    sections: dict[str, Callable[[], None]] = {
        "plugins": _print_plugins,
        "searchpath": lambda: print_table(["provider", "search path"], composer.list_search_path()),
        "defaults-tree": lambda: print(
            *_format_tree(composer.compute_defaults_list(overrides).defaults_tree), sep="\n"
        ),
        "defaults": lambda: _print_defaults(composer, overrides),
        "config": print_config,
    }
    for name, print_section in sections.items():
        if topic in ("all", name):
            print(f"\n# {name}")
            print_section()


def _print_plugins() -> None:
    choices = [(group, name, own.__module__) for group in GROUPS for name, own in get_choices(group).items()]
    rows = [(f"{group}={name}", module) for group, name, module in choices if not module.startswith("harness.")]
    rows += [("file", str(file)) for file in plugins.imported_files().values()]
    print_table(["plug-in", "from"], rows or [("none", "")])


def _print_defaults(composer: Composer, overrides: Sequence[Override]) -> None:
    entries = [(str(each.config_path), each) for each in composer.compute_defaults_list(overrides).defaults]
    rows = [
        (
            path.removeprefix(COMPLETED_PREFIX),
            each.package or "_global_",
            (each.parent or "").removeprefix(COMPLETED_PREFIX),
        )
        for path, each in entries
        if not path.startswith("hydra/")
    ]
    print_table(["config", "package", "parent"], rows)


def _format_tree(tree: DefaultsTreeNode | InputDefault, depth: int = -1) -> Iterator[str]:
    node = tree.node if isinstance(tree, DefaultsTreeNode) else tree
    if depth >= 0:  # the root stands for no file
        name = _get_name(node)
        if name.startswith("hydra/"):
            return
        yield "  " * depth + name.removeprefix(COMPLETED_PREFIX)
    for child in tree.children or () if isinstance(tree, DefaultsTreeNode) else ():
        yield from _format_tree(child, depth + 1)


def _get_name(node: InputDefault) -> str:
    if node.is_self():
        return "_self_"
    return node.get_config_path() if node.get_name() else f"{node.get_group_path()}: null"
