"""Dask over warpwire: the protocol `warpwire://`, and communicators on workers.

The protocol needs no import, since Dask finds it by its entry point.
"""

from ._group import Group, connect

__all__ = ["Group", "connect"]
