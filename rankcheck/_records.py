"""Dataclasses to plain data and back, with every type checked, since files come from anywhere."""

import dataclasses
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgpack

_Record = TypeVar("_Record")
_Loader = Callable[[Any], Any]


def dump(value: Any) -> Any:
    """Turn dataclasses into dictionaries, and tuples into lists, at every depth."""
    if dataclasses.is_dataclass(value):
        return {field.name: dump(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, (tuple, list)):
        return [dump(item) for item in value]
    if isinstance(value, dict):
        return {key: dump(item) for key, item in value.items()}
    return value


def load(kind: type[_Record], data: Any) -> _Record:
    """Build a `kind` from plain data, skipping unknown keys. Raise ValueError if it does not fit."""
    record: _Record = _loader(kind)(data)  # type: ignore[arg-type]
    return record


def pack(value: Any) -> bytes:
    """Encode as msgpack. A dataclass becomes a map without the fields that have their default."""
    packed: bytes = msgpack.packb(value, default=_without_defaults, unicode_errors="backslashreplace")
    return packed


def unpack(kind: type[_Record], packed: bytes) -> _Record:
    return load(kind, msgpack.unpackb(packed, use_list=False, strict_map_key=False))


def _without_defaults(record: Any) -> dict[str, Any]:
    return {
        name: value
        for name, default in _defaults(type(record))  # type: ignore[arg-type]
        if (value := getattr(record, name)) != default
    }


@cache
def _defaults(kind: type) -> list[tuple[str, Any]]:
    return [(field.name, field.default) for field in dataclasses.fields(kind)]


def _expect(data: Any, *kinds: type) -> Any:
    if not isinstance(data, kinds):
        raise ValueError(f"expected {kinds[0].__name__}, found {type(data).__name__}")
    return data


@cache
def _loader(kind: Any) -> _Loader:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _record_loader(kind)
    if origin in (types.UnionType, typing.Union):
        present = _loader(arguments[0])
        return lambda data: None if data is None else present(data)
    if origin is dict:
        key, value = map(_loader, arguments)
        return lambda data: {key(k): value(v) for k, v in _expect(data, dict).items()}
    if origin is list or (origin is tuple and arguments[-1] is ...):
        item = _loader(arguments[0])
        return lambda data: origin(map(item, _expect(data, list, tuple)))
    if origin is tuple:
        items = list(map(_loader, arguments))
        return lambda data: tuple(f(x) for f, x in zip(items, _expect(data, list, tuple), strict=True))
    kinds = (float, int) if kind is float else (kind,)
    return lambda data: data if type(data) is kind else _expect(data, *kinds)


def _record_loader(kind: Any) -> _Loader:
    loaders = {name: _loader(hint) for name, hint in typing.get_type_hints(kind).items() if name != "_"}

    def load_record(data: Any) -> Any:
        values = {name: loaders[name](v) for name, v in _expect(data, dict).items() if name in loaders}
        try:
            return kind(**values)
        except TypeError as error:
            raise ValueError(f"an incomplete {kind.__name__}: {error}") from None

    return load_record
