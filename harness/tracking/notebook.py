"""Shows the output of a run's processes in a notebook, where their own standard output would not reach the cell."""

import html
import re
import sys
from pathlib import Path

STEP_LINE = re.compile(r"step (\d+)/(\d+)  (?!eval:|test:|lm_eval/)")


def is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class NotebookProgress:
    """Follows a file. Each training step updates one progress bar, and any other line is printed."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._position = 0
        self._has_bar = False

    def update(self) -> None:
        """Shows the complete lines that were added since the last call."""
        with self._file.open("rb") as stream:
            stream.seek(self._position)
            lines = [line for line in stream if line.endswith(b"\n")]
        self._position += sum(map(len, lines))
        for line in (line.decode(errors="replace").rstrip() for line in lines):
            if step := STEP_LINE.match(line):
                self._show_bar(f'<progress value="{step[1]}" max="{step[2]}"></progress> {html.escape(line)}', line)
            else:
                print(line, flush=True)

    def _show_bar(self, markup: str, text: str) -> None:
        from IPython.display import display

        content = {"text/html": markup, "text/plain": text}
        display(content, raw=True, display_id=str(self._file), update=self._has_bar)
        self._has_bar = True
