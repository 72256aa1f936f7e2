"""The RANKCHECK* environment variables, read as people type them."""

from __future__ import annotations

import difflib
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rankcheck._console import say

IGNORABLE = (
    "tensors", "shape", "dtype", "device", "layout", "root", "reduce_op", "splits", "members", "label",
    "callsite", "split_ranks", "parameter", "nonfinite",
)  # fmt: skip
_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")
FAKE_CUDA = "_RANKCHECK_FAKE_CUDA"  # set for the processes of `rankcheck run --cpu`
_ALREADY_SAID = "_RANKCHECK_SAID"


@dataclass(frozen=True)
class Settings:
    mode: str = "off"  # or "strict", "watch", or "invalid" when the value could not be read
    directory: str = ""
    ignore: frozenset[str] = frozenset()
    required: bool = False
    interface: str = ""
    ports: range | None = None
    warn_after: float = 60.0
    callsites_must_agree: bool = False
    collect_locals: bool = True
    trace: bool = False
    on_report: tuple[str, ...] = ()
    metrics: str = ""
    values: str = "warn"  # or "error", or "off"
    complaints: tuple[str, ...] = ()

    @classmethod
    def read(cls, environment: Mapping[str, str] = os.environ) -> Settings:
        """Read every variable. One that is misspelt keeps its default and adds to `complaints`."""
        values: dict[str, Any] = {}
        complaints = []
        for name in sorted(filter(is_ours, environment)):
            quotes = "" if name == "RANKCHECK_ON_REPORT" else "\"'"  # in a command they have a meaning
            text = environment[name].strip().strip(quotes).strip()
            if name not in _VARIABLES:
                complaints.append(f"{name} is not a setting.{_nearest(name.upper(), _VARIABLES, 0)}")
            elif text:
                attribute, parse = _VARIABLES[name]
                try:
                    values[attribute] = parse(text)
                except _Unreadable as error:
                    complaints.append(f"{name}={text}: {error}")
                    if error.salvaged is not None:
                        values[attribute] = error.salvaged
        return cls(**values, complaints=tuple(complaints))

    @classmethod
    def switched_on(cls, mode: str | None) -> Settings:
        """Return the settings for checking that code asks for: in `mode`, or RANKCHECK's, or else strict."""
        if mode not in (None, "strict", "watch"):
            raise ValueError(f"mode must be 'strict' or 'watch', not {mode!r}")
        settings = cls.read()
        settings.complain()
        return replace(settings, mode=mode or ("watch" if settings.mode == "watch" else "strict"))

    def complain(self) -> None:
        """Print the complaints, unless this process or the launcher that started it has done so."""
        text = "\n".join(self.complaints)
        if text and os.environ.get(_ALREADY_SAID) != text:
            os.environ[_ALREADY_SAID] = text
            for complaint in self.complaints:
                say(complaint)

    def terms(self) -> dict[str, str]:
        """Return the settings on which all ranks must agree, or they would judge a call differently."""
        return {
            "RANKCHECK": self.mode,
            "RANKCHECK_IGNORE": ",".join(sorted(self.ignore)) or "unset",
            "RANKCHECK_CALLSITES": "error" if self.callsites_must_agree else "note",
        }


def is_ours(name: str) -> bool:
    return name.upper().replace("_", "", name[4:5] == "_").startswith("RANKCH")


class _Unreadable(ValueError):
    def __init__(self, message: str, salvaged: object = None) -> None:
        super().__init__(message)
        self.salvaged = salvaged


def _nearest(word: str, choices: Iterable[str], cutoff: float = 0.5) -> str:
    close = difflib.get_close_matches(word, list(choices), 1, cutoff)
    return f" Did you mean {close[0]}?" if close else ""


def _choice(meanings: Mapping[str, object], usage: str, salvaged: object = None) -> Callable[[str], object]:
    def parse(text: str) -> object:
        if text.lower() not in meanings:
            raise _Unreadable(f"expected {usage}.{_nearest(text.lower(), meanings)}", salvaged)
        return meanings[text.lower()]

    return parse


def _fields(text: str) -> frozenset[str]:
    names = set(re.findall(r"[^\s,;]+", text.lower()))
    known = frozenset(names.intersection(IGNORABLE))
    if unknown := sorted(names - known):
        hints = "".join(_nearest(name, IGNORABLE, 0.6) for name in unknown)
        raise _Unreadable(
            f"cannot ignore {', '.join(unknown)}.{hints or ' Choose from ' + ', '.join(IGNORABLE) + '.'}", known
        )
    return known


def _ports(text: str) -> range:
    match = re.fullmatch(r"(\d{1,5})(?:\s*(?:-|:|\.\.)\s*(\d{1,5}))?", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) < 65536:
        raise _Unreadable("expected a range of ports, such as 29600-29699.")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _seconds(text: str) -> float:
    if text.lower() in (*_OFF, "never"):
        return math.inf
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(s|sec|m|min|h)?", text.lower())
    if not match:
        raise _Unreadable("expected seconds, such as 60 or 5m.")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1) or math.inf


def _folder(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def _command(text: str) -> tuple[str, ...]:
    try:
        program, *arguments = [text] if os.path.isfile(text) else shlex.split(text)
    except ValueError as error:
        raise _Unreadable(f"expected a command and its arguments: {str(error).lower()}.") from None
    return (os.path.expanduser(program), *arguments)


_MODES = dict.fromkeys((*_ON, "strict"), "strict") | dict.fromkeys(_OFF, "off") | {"watch": "watch"}
_SWITCH = dict.fromkeys(_ON, True) | dict.fromkeys(_OFF, False)
_CALLSITES = dict.fromkeys((*_OFF, "note"), False) | {"error": True}
_VALUES = dict.fromkeys((*_ON, "warn"), "warn") | dict.fromkeys(_OFF, "off") | {"error": "error"}
_VARIABLES: dict[str, tuple[str, Callable[[str], object]]] = {
    "RANKCHECK": ("mode", _choice(_MODES, "1, strict, watch or 0, so the job runs unchecked", "invalid")),
    "RANKCHECK_DIR": ("directory", _folder),
    "RANKCHECK_IGNORE": ("ignore", _fields),
    "RANKCHECK_REQUIRED": ("required", _choice(_SWITCH, "1 or 0")),
    "RANKCHECK_SOCKET_IFNAME": ("interface", str),
    "RANKCHECK_PORTS": ("ports", _ports),
    "RANKCHECK_WARN_AFTER": ("warn_after", _seconds),
    "RANKCHECK_CALLSITES": ("callsites_must_agree", _choice(_CALLSITES, "error or note")),
    "RANKCHECK_LOCALS": ("collect_locals", _choice(_SWITCH, "1 or 0", False)),
    "RANKCHECK_ON_REPORT": ("on_report", _command),
    "RANKCHECK_METRICS": ("metrics", _folder),
    "RANKCHECK_VALUES": ("values", _choice(_VALUES, "warn, error or 0")),
    "RANKCHECK_TRACE": ("trace", _choice(_SWITCH, "1 or 0")),
}
