"""Where DeepEP defines V1."""

from warpwire.deep_ep._buffer import Buffer

__all__ = ["Buffer"]
