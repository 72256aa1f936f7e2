"""Dataclasses to plain data and back, with every type checked, since files come from anywhere."""

import dataclasses
from functools import cache
from typing import Any, TypeVar

import msgpack
import msgspec

_Record = TypeVar("_Record")


def dump(value: Any) -> Any:
    """Turn dataclasses into dictionaries, at every depth."""
    # Not msgspec.to_builtins: it leaves out the fields of a decoded record that have their default.
    if dataclasses.is_dataclass(value):
        return {field.name: dump(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: dump(item) for key, item in value.items()}
    return [dump(item) for item in value] if isinstance(value, (tuple, list)) else value


def load(kind: type[_Record], data: Any) -> _Record:
    """Build a `kind` from plain data, skipping unknown keys. Raise ValueError if it does not fit."""
    return msgspec.convert(data, kind)


def pack(value: Any) -> bytes:
    """Encode as msgpack. A dataclass becomes a map without the fields that have their default."""
    packed: bytes = msgpack.packb(value, default=_without_defaults, unicode_errors="backslashreplace")
    return packed


def unpack(kind: type[_Record], packed: bytes) -> _Record:
    return msgspec.msgpack.decode(packed, type=kind)


def _without_defaults(record: Any) -> dict[str, Any]:
    return {
        name: value
        for name, default in _defaults(type(record))  # type: ignore[arg-type]
        if (value := getattr(record, name)) != default
    }


@cache
def _defaults(kind: type) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in dataclasses.fields(kind)]
