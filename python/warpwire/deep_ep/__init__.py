"""DeepEP's V1 interface: write `from warpwire import deep_ep` in place of `import deep_ep`."""

import torch

from . import autograd
from ._buffer import Buffer
from ._config import Config
from ._events import EventHandle, EventOverlap

topk_idx_t = torch.int64

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "autograd", "topk_idx_t"]
