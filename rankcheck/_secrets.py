"""Mask what looks like a secret.

A `Report` masks all its text as it is made, so every view of it is covered. Text that is cut short or goes into a
trace is masked where it is captured, since half a secret cannot be recognised later.
"""

import dataclasses
import re
from typing import Any

MASK = "<masked>"
_WORDS = (
    r"secret|passw|passphrase|pwd|credential|cookie|bearer|authoriz|(?<![a-z])(?:auth|pass|pin|dsn)(?![a-z])"
    r"|(?:api|access|private|secret|signing|license|ssh|wandb|aws|openai|hf)[_-]?key"
)
_TEXT_WORDS = r"token(?!s|iz)|session_?id"  # as numbers, these are counts and ids
_NAME = re.compile(_WORDS, re.IGNORECASE)
_TEXT_NAME = re.compile(rf"{_TEXT_WORDS}|(?:^|_)key$", re.IGNORECASE)
_VALUE = re.compile(
    r"\b(?:hf_|sk-|sk_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|ASIA|AIza|eyJ)[\w.\-/+=]{8,}"
    r"|(?<=://)(?:[^/\s@:]*:\S+|[^/\s@]+)(?=@)"
    r"|-----BEGIN.*?(?:-----END[ A-Z]*-----|\Z)"
    r"|(?<=[Bb]earer )[^\s\"']+"
    r"|\b(?=[A-Za-z+]*\d)(?=\d*[A-Za-z])[A-Za-z0-9+]{32,}={0,2}",
    re.DOTALL,
)
_KEY = rf"(?:{_WORDS}|{_TEXT_WORDS}|signature)"
_QUOTED = r"""(?:"[^"\n]*"|'[^'\n]*')"""
# A bare word. A call, a subscript or a constant is code, which the reader needs.
_BARE = r"""(?!(?:True|False|None)\b|[\w.]*[(\[])[^\s&"'(),=][^\s&"'(),]*"""
# In each, the first group is what introduces the secret.
_INTRODUCED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(authorization[\"']?: *(?:basic|token|bearer) +)[^\s\"']+",
        rf"""({_KEY}\w{{0,40}}["']?\]? *[=:] *){_QUOTED}""",
        rf"({_KEY}\w{{0,40}}=|{_KEY}(?:_\w{{1,40}}|ord|d|ation)?: *(?!(?:bearer|basic|token) ))(?:{_BARE})",
        rf"""((?<![a-z])key["']? *[=:] *){_QUOTED}""",
        rf"((?<![a-z])key=)(?=\S*\d){_BARE}",
        r"""([?&;](?:[\w-]{0,40}(?:key|sig))=)[^\s&"']+""",
        rf"((?<!\S)--?(?:[\w-]{{0,40}}?{_KEY}(?:ord|d|s)?|[\w-]{{0,40}}key)(?: +|=))(?!-)(?:{_QUOTED}|\S+)",
    )
]
# A hash in one of these is a name, and no secret.
_LEFT_ALONE = ("file", "short_file", "place", "path", "host", "job", "id", "group")


def is_secret_name(name: str, holds_text: bool) -> bool:
    return bool(_NAME.search(name) or (holds_text and _TEXT_NAME.search(name)))


def scrub(text: str) -> str:
    for pattern in _INTRODUCED:
        text = pattern.sub(rf"\1{MASK}", text)
    return _VALUE.sub(MASK, text)


def scrub_fields(record: Any, *skipped: str) -> dict[str, Any]:
    """Return those fields of a dataclass that hold a secret at any depth, with the secrets masked."""
    values = ((field.name, getattr(record, field.name)) for field in dataclasses.fields(record))
    skipped += _LEFT_ALONE
    return {name: masked for name, value in values if name not in skipped and (masked := _scrubbed(value)) != value}


def _scrubbed(value: Any) -> Any:
    if isinstance(value, str):
        return value and scrub(value)
    if isinstance(value, tuple) and value and not isinstance(value[0], int):
        return tuple(map(_scrubbed, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and (changes := scrub_fields(value)):
        return dataclasses.replace(value, **changes)
    return value
