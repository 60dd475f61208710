"""DeepEP's interfaces, V1 and V2. Under `warpwire deep-ep`, `import deep_ep` gives this package."""

import torch

# Public modules are loaded again as `deep_ep.utils` and so on, so their imports are absolute.
from . import autograd, utils
from ._buffer import Buffer
from ._config import Config
from ._elastic import ElasticBuffer
from ._events import EventHandle, EventOverlap
from ._index import EPHandle
from ._rejoin import Rejoin

#: The release of DeepEP whose interfaces these are.
__version__ = "2.1.0"

topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "Rejoin",
    "autograd",
    "topk_idx_t",
    "utils",
]
