"""The tuning of `dispatch` and `combine`."""

from dataclasses import dataclass

from .. import _native
from ._prefill import MIN_TOKENS, ROW_ELEMENTS


@dataclass
class Config:
    """The tuning of `dispatch`, like DeepEP's `Config`.

    Only `num_sms` has an effect. The rest are accepted so that DeepEP's tables can be kept.
    """

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Returns the bytes that the first `dispatch` allocates, for top-8 and eight ranks a host.

        Raises `InvalidError` if a size is out of range.
        """
        hosts = [min(8, num_ranks - first) for first in range(0, num_ranks, 8)]
        shape = (num_ranks, max(ROW_ELEMENTS, hidden_bytes // 2), 8, MIN_TOKENS)
        return _native.prefill_bytes(shape, self.num_sms, hosts)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Returns 0, since `get_nvl_buffer_size_hint` covers the network too."""
        return 0
