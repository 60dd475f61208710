"""Plans and launches the two fused products on a GPU."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import _dtypes, _native
from .._communicator import Communicator
from .._memory import Window
from . import _kernels

#: A tensor descriptor's rows start at multiples of this many elements.
ALIGNMENT = 8
TILE_K = _kernels.TILE_K.value
#: The programs that send to direct peers, and over a network.
SENDERS = 16, 2
CONTEXTS = 2
#: The elements in one put. Over TCP, each has a fixed cost for the receiver.
PIECE = 1 << 17
#: The largest tiles that make up as many.
RUN = 4


class Tiling(NamedTuple):
    """The kernels' options. `GROUP` rows of tiles are computed together, to share their columns."""

    TILE_M: int
    TILE_N: int
    GROUP: int
    num_warps: int
    num_stages: int


def _aligned(matrix: Tensor) -> Tensor:
    """Returns the matrix, or a copy of it, as a tensor descriptor can describe it."""
    (rows, columns), (pitch, step) = matrix.shape, matrix.stride()
    if step == 1 and pitch >= columns and pitch % ALIGNMENT == 0 and matrix.data_ptr() % 16 == 0:
        return matrix
    return matrix.new_empty(rows, columns + -columns % ALIGNMENT)[:, :columns].copy_(matrix)


def _describe(matrix: Tensor, *tile: int) -> Any:
    return TensorDescriptor.from_tensor(_aligned(matrix), list(tile))


def _weight(weight: Tensor, tiling: Tiling) -> tuple[Any, bool]:
    """Returns its descriptor, and whether that is of the transpose, as `nn.Linear` keeps it."""
    if weight.stride(0) == 1:
        return _describe(weight.T, tiling.TILE_N, TILE_K), True
    return _describe(weight, TILE_K, tiling.TILE_N), False


class Products:
    def __init__(self, comm: Communicator) -> None:
        self._comm, self._order = comm, _native.Order(comm._raw)
        self._is_networked = any(comm.route(peer) != "direct" for peer in range(comm.size))
        # All ranks must cut their matrices alike.
        room = torch.cuda.get_device_properties(comm.device).shared_memory_per_block_optin
        self._shared_bytes = min(map(json.loads, comm.all_gather(json.dumps(room).encode())))
        self._contexts = CONTEXTS if self._is_networked else 1
        signals = comm.size * _kernels.CHUNKS.value + 1
        self.devcomm = comm.devcomm(contexts=self._contexts, signals=signals, barriers=1)
        self._calls = comm.window("fused calls", 2 * comm.size, "int64")
        self._goals = comm.buffer(_kernels.CHUNKS.value, "int64")
        self._next_tile = comm.buffer(1, "int32")
        self._window = comm.window("fused products", ALIGNMENT, "bfloat16")
        self._routes = {"CONTEXTS": self._contexts, "NETWORKED": self._is_networked}

    def _tiling(self, m: int, n: int) -> Tiling:
        widest = 256 if self._shared_bytes >= 160 << 10 else 128
        tile_m = min(128, max(16, triton.next_power_of_2(m)))
        tile_n = min(widest, max(16, triton.next_power_of_2(n)))
        stages = min(4, (self._shared_bytes - 1024) // (2 * TILE_K * (tile_m + tile_n)))
        warps = 8 if tile_m == 128 else 4
        return Tiling(tile_m, tile_n, 4 if self._is_networked else 8, warps, stages)

    @contextlib.contextmanager
    def _call(
        self, like: Tensor, elements: int, shapes: object, chunks: tuple[int, int] = (0, 0)
    ) -> Iterator[Window]:
        """Gives a window that every rank has finished with, once all have made the same call.

        `chunks` has the elements in a shard that is to come, and in each of its chunks.
        """
        if len(self._window) < elements:
            size = max(elements, len(self._window) * 5 // 4)
            self._window = self._comm.window("fused products", size, "bfloat16")
        with torch.cuda.device(like.device):
            stream = self._comm._streams.current({"torch"})
            self._order.step(stream)
            label = zlib.crc32(repr((like.dtype, shapes)).encode())
            state = self._calls, self._goals, self._next_tile
            _kernels.begin[(1,)](self.devcomm, *state, label, *chunks)
            yield self._window.view(_dtypes.name_of(like.dtype))
            self._order.step(stream)

    def _programs(self, wanted: int) -> int:
        return max(1, min(self._comm.sms, wanted))

    def all_gather_matmul(self, output: Tensor, kept: Tensor, x: Tensor, weight: Tensor) -> None:
        """Fills `output`, and `kept` with the gathered `x` unless it has no rows."""
        (m, k), n, ranks = x.shape, weight.shape[1], self._comm.size
        pitch, tiling = k + -k % ALIGNMENT, self._tiling(m, n)
        group = tiling.GROUP * tiling.TILE_M
        chunk_rows = triton.cdiv(m, _kernels.CHUNKS.value * group) * group
        chunks = m * pitch, chunk_rows * pitch
        with self._call(x, ranks * m * pitch, ("gather", m, k), chunks) as window:
            if not x.numel():
                output.zero_()
                return
            flat = torch.from_dlpack(window.__dlpack__(stream=-1))
            gathered = flat[: ranks * m * pitch].view(ranks * m, pitch)[:, :k]
            gathered.view(ranks, m, k)[self._comm.rank] = x
            # With no columns there are no tiles, but the rows are still sent.
            b, transposed = _weight(weight if n else weight.new_zeros(k, 1), tiling)
            senders = SENDERS[self._is_networked]
            tiles = ranks * triton.cdiv(m, tiling.TILE_M) * triton.cdiv(n, tiling.TILE_N)
            programs = self._programs(tiles + senders)
            _kernels.all_gather_matmul[(programs,)](
                self.devcomm,
                window,
                _describe(gathered, tiling.TILE_M, TILE_K),
                b,
                output,
                self._goals,
                self._next_tile,
                *(m, n, k, pitch, chunk_rows, min(senders, programs)),
                PIECE=PIECE,
                TRANSPOSED=transposed,
                **self._routes,
                **tiling._asdict(),
            )
            if len(kept):
                kept.copy_(gathered)

    def matmul_reduce_scatter(self, output: Tensor, x: Tensor, weight: Tensor) -> None:
        (m, n), ranks = output.shape, self._comm.size
        tiling = self._tiling(m, n)
        tiles = triton.cdiv(m, tiling.TILE_M) * triton.cdiv(n, tiling.TILE_N)
        inbox = ranks * tiles * tiling.TILE_M * tiling.TILE_N
        with self._call(x, inbox * (1 + self._is_networked), ("scatter", m, n)) as window:
            if not tiles:
                return
            if not len(weight):
                x, weight = x.new_zeros(len(x), 1), weight.new_zeros(1, n)
            b, transposed = _weight(weight, tiling)
            senders = SENDERS[True] if self._is_networked else 0
            programs = self._programs(ranks * tiles + senders)
            marks = ranks * tiles if self._is_networked else 0
            _kernels.matmul_scatter[(programs,)](
                self.devcomm,
                window,
                _describe(x, tiling.TILE_M, TILE_K),
                b,
                self._next_tile,
                torch.zeros(marks, dtype=torch.int32, device=x.device),
                *(m, n, len(weight), min(senders, max(1, programs // 4))),
                RUN=RUN if self._is_networked else 1,
                TRANSPOSED=transposed,
                **self._routes,
                **tiling._asdict(),
            )
            _kernels.meet[(1,)](self.devcomm, num_warps=16)
            parts = torch.from_dlpack(window.__dlpack__(stream=-1))
            grid = tiles, tiling.TILE_M // _kernels.ROWS.value
            _kernels.add_up[grid](parts, output, m, n, ranks, tiling.TILE_M, tiling.TILE_N)
