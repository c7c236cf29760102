"""Tab completion of commands, groups, choices and keys, which is installed as Hydra's is."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from harness.cli.main import COMMANDS
from harness.core.errors import UserError
from harness.settings.composition.composer import Composer
from harness.settings.composition.config_files import DEFAULT_CONFIG

# No space follows a candidate that ends in `=` or a dot. Without any candidate, file names are completed.
# Bash splits a word at `=`, so only what follows that is replaced.
BASH = """\
_harness_complete() {
  [[ ${1##*/} != python* || ${COMP_WORDS[1]} == *train.py ]] || return 0
  local line=${COMP_LINE:0:COMP_POINT}
  COMPREPLY=($(COMP_LINE=$line QUERY))
  [[ ${COMPREPLY[0]} != *[=.] ]] || compopt -o nospace
  [[ $COMP_WORDBREAKS != *=* || ${line##* } != *=* ]] || COMPREPLY=("${COMPREPLY[@]#*=}")
}
complete -o default -F _harness_complete harness train.py python python3"""
ZSH = """\
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }
_harness_complete() {
  local -a found=(${(f)"$(COMP_LINE="${words[1,CURRENT-1]} $PREFIX" QUERY)"})
  (( $#found )) || { compset -P '*='; _files; return; }
  compadd -Q -S '' -- ${(M)found:#*[=.]}
  compadd -Q -- ${found:#*[=.]}
}
compdef _harness_complete harness train.py"""
SCRIPTS = {
    "install=bash": BASH,
    "install=zsh": ZSH,
    "install=fish": """complete -c harness -a '(COMP_LINE=(commandline -cp) QUERY)'""",
    "uninstall=bash": "complete -r harness train.py python python3",
}
CONFIG_DIR_FLAGS = ("-cd", "--config-dir", "-cp", "--config-path")


def handle_shell_completion(action: str) -> None:
    """Prints the script that a shell evaluates, or the candidates for the last word of `$COMP_LINE`."""
    if action == "query":
        with suppress(UserError):  # the line is still being typed
            print(*list_candidates(os.environ.get("COMP_LINE", "")), sep="\n")
    elif action in SCRIPTS:
        print(SCRIPTS[action].replace("QUERY", f"{shlex.quote(sys.executable)} -P -m harness train -sc query"))
    else:
        raise UserError(f"--shell-completion takes {', '.join(SCRIPTS)}.")


def list_candidates(line: str) -> list[str]:
    """Returns the words that could complete the line's last one."""
    *words, last = line.split(" ")
    words = list(filter(None, words))
    if len(words) == 1 and Path(words[0]).name == "harness":
        return [command for command in COMMANDS if command.startswith(last)]
    folders = [Path(value).expanduser() for flag, value in pairwise(words) if flag in CONFIG_DIR_FLAGS]
    names = [value for flag, value in pairwise(words) if flag in ("-cn", "--config-name")]
    composer = Composer(names[-1] if names else DEFAULT_CONFIG, folders)
    group, has_value, typed = last.partition("=")
    if has_value:
        earlier = typed.rpartition(",")[0]
        prefix = f"{group}={earlier}," if earlier else f"{group}="
        return [word for choice in composer.options(group) if (word := prefix + choice).startswith(last)]
    choices = [composer.parse(word)[0] for word in words if word.partition("=")[0] in composer.groups() and "=" in word]
    keys = [f"{key}=" for key in _list_keys(composer.values(choices))]
    # As with folders, a group is completed before the keys in it.
    nearest = {
        key[: key.index(".", len(last)) + 1] if "." in key[len(last) :] else key for key in keys if key.startswith(last)
    }
    return sorted(nearest | {f"{name}=" for name in composer.groups() if name.startswith(last)})


def _list_keys(values: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        yield from _list_keys(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else [prefix + key]
