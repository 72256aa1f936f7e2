"""Mask what looks like a secret before it can reach a report or another rank."""

import re

MASK = "<masked>"
_WORDS = (
    r"secret|passw|passphrase|pwd|credential|cookie|bearer|authoriz|(?<![a-z])(?:auth|pass|pin|dsn)(?![a-z])"
    r"|(?:api|access|private|secret|signing|license|ssh|wandb|aws|openai|hf)_?key"
)
_NAME = re.compile(_WORDS, re.IGNORECASE)
_TEXT_NAME = re.compile(r"token(?!s|iz)|session_?id|_key$", re.IGNORECASE)  # as numbers, these are counts and ids
_VALUE = re.compile(
    r"\b(?:hf_|sk-|sk_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|ASIA|AIza|eyJ)[\w.\-/+=]{8,}"
    r"|(?<=://)[^/\s@]+(?=@)"
    r"|-----BEGIN.*"
    r"|(?<=[Bb]earer )\S+"
    r"|\b(?=[A-Za-z+]*\d)(?=\d*[A-Za-z])[A-Za-z0-9+]{32,}={0,2}",
    re.DOTALL,
)
_ASSIGNED = re.compile(
    rf"""((?:{_WORDS}|token(?!s|iz)|signature)\w*["']?\s*)(?:([=:]\s*)(["'])[^"']*\3|=[^\s&"'(),=]+(?![\w(]))""",
    re.IGNORECASE,
)


def is_secret_name(name: str, holds_text: bool) -> bool:
    return bool(_NAME.search(name) or (holds_text and _TEXT_NAME.search(name)))


def scrub(text: str) -> str:
    return _VALUE.sub(MASK, _ASSIGNED.sub(lambda match: f"{match[1]}{match[2] or '='}{MASK}", text))
