"""The tuning of `dispatch` and `combine`."""

from dataclasses import dataclass

from .._errors import InvalidError
from ._results import pool_bytes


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
        """Returns the `num_nvl_bytes` in which peers can write the results of 4,096 tokens each.

        Raises `InvalidError` if a size is below 1.
        """
        if min(hidden_bytes, num_ranks) < 1:
            raise InvalidError(f"hidden_bytes is {hidden_bytes} and num_ranks {num_ranks}")
        return pool_bytes(4096, min(num_ranks, 8), hidden_bytes)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Returns 0, since the first `dispatch` allocates what the network needs."""
        return 0
