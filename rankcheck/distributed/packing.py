"""Objects as msgpack. Nothing is ever unpickled."""

from __future__ import annotations

import math
from typing import Any

import msgpack
import numpy as np

from rankcheck.errors import DistBackendError

_TUPLE, _ARRAY, _SCALAR = range(3)
_CARRIED = "None, bool, int, float, str, bytes, lists, tuples, dicts and NumPy arrays"


def pack_object(value: object) -> bytes:
    """Raise TypeError for an object that msgpack cannot carry."""
    try:
        return _pack(value)
    except (RecursionError, ValueError) as error:
        raise TypeError(f"msgpack cannot carry this object, which may contain itself: {error}") from None


def unpack_object(data: bytes) -> Any:
    try:
        return _unpack(data)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        raise DistBackendError(f"what arrived is not an object, so the ranks' calls differ: {error!r}") from None


def _pack(value: object) -> bytes:
    return bytes(msgpack.packb(value, default=_simplify, strict_types=True, unicode_errors="surrogatepass"))


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_restore, strict_map_key=False, unicode_errors="surrogatepass")


def _simplify(value: object) -> object:
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.hasobject or value.dtype.names:
            raise TypeError(f"msgpack cannot carry an array of {value.dtype}")
        fields = [value.dtype.str, list(value.shape), np.asarray(value).tobytes()]
        return msgpack.ExtType(_ARRAY if isinstance(value, np.ndarray) else _SCALAR, _pack(fields))
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, _pack(list(value)))
    if isinstance(value, (dict, list)):  # a Counter, say
        return dict(value) if isinstance(value, dict) else list(value)
    what = "an integer of more than 64 bits" if type(value) is int else f"an object of type {type(value).__name__}"
    raise TypeError(f"msgpack cannot carry {what}. The object calls take {_CARRIED}")


def _restore(code: int, data: bytes) -> object:
    if code == _TUPLE:
        return tuple(_unpack(data))
    dtype, shape, elements = _unpack(data)
    flat = np.frombuffer(elements, dtype, math.prod(shape)) if elements else np.zeros(math.prod(shape), dtype)
    array = flat.reshape(shape).copy()
    return array if code == _ARRAY else array[()]
