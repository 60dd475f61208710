"""The tuning of `dispatch` and `combine`."""

from dataclasses import dataclass

from .. import _native
from ._prefill import LEAST_TOKENS, ROW_ELEMENTS


@dataclass
class Config:
    """Only `num_sms` has an effect. The rest are accepted so that DeepEP's tables can be kept."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """What the first `dispatch` allocates, for top-8 and hosts of eight ranks."""
        hosts = [min(8, num_ranks - first) for first in range(0, num_ranks, 8)]
        shape = (num_ranks, max(ROW_ELEMENTS, hidden_bytes // 2), 8, LEAST_TOKENS)
        return _native.prefill_bytes(shape, self.num_sms, hosts)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Nothing: the other hint covers the network too."""
        return 0
