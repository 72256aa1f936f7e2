"""The groups that `rankcheck run --cpu` has made on Gloo in another backend's place."""

from __future__ import annotations

import weakref
from typing import Any

asked_for: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # the backend, by torch group
