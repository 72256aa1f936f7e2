"""A report for a stream: in colour on a terminal, plain anywhere else."""

from __future__ import annotations

import io
import os
from typing import TextIO

from rankcheck._console import printable
from rankcheck.report.model import Report
from rankcheck.report.text import layout, plain

_STYLES = {"headline": "bold red", "label": "cyan", "value": "bold", "place": "green", "source": "dim"}


def render(report: Report, stream: TextIO) -> str:
    lines = layout(report)
    if plain(lines) != report.text:  # saved by another release, or edited: show what was saved
        return "".join(printable(line) + "\n" for line in report.text.splitlines())
    if not _wants_colour(stream):
        return report.text
    from rich.console import Console  # slow to import, and most jobs log to a file
    from rich.text import Text

    styles = _STYLES | ({"headline": "bold yellow"} if report.is_warning else {})
    console = Console(file=(out := io.StringIO()), force_terminal=True, color_system="standard", soft_wrap=True)
    for line in lines:
        console.print(Text.assemble(*((text, styles.get(role, "")) for text, role in line)))
    return out.getvalue()


def _wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    try:
        return stream.isatty()
    except (AttributeError, ValueError):
        return False
