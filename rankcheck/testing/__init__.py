"""Checked ranks in pytest: the `ranks` marker, and `expect_desync`. See docs/ci.md.

Names load on first use, because every pytest run executes this file.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankcheck.testing.expecting import expect_desync

__all__ = ["expect_desync"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'rankcheck.testing' has no attribute {name!r}")
    from rankcheck.testing import expecting

    return getattr(expecting, name)
