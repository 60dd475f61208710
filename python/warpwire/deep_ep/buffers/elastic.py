"""Where DeepEP defines V2."""

from warpwire.deep_ep._elastic import ElasticBuffer
from warpwire.deep_ep._index import EPHandle

__all__ = ["EPHandle", "ElasticBuffer"]
