"""The fused products' kernels, which use only what `warpwire.triton` offers to anyone.

The matrix that is gathered or scattered has `m` rows for each rank. Programs take its tiles from a
shared count, so that one which has been sending or serving the network joins in late.
"""

import triton
import triton.language as tl

import warpwire
import warpwire.triton as ww

#: The signals for each sender's shard. Each counts the elements that have come of some of its rows.
CHUNKS = tl.constexpr(64)
#: The rows of a tile that one program adds up.
ROWS = tl.constexpr(16)
TILE_K = tl.constexpr(64)


@triton.jit
def chunk_size(chunk: tl.tensor, shard: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Returns the elements in a chunk of a shard, all but the last of which have `step`."""
    return tl.maximum(0, tl.minimum(step, shard - tl.cast(chunk, tl.int64) * step))


@triton.jit(do_not_specialize=["label", "shard", "step"])
def begin(
    comm: warpwire.DevComm,
    calls: warpwire.Window,
    goals: tl.tensor,
    next_tile: tl.tensor,
    label: tl.int64,
    shard: tl.int64,
    step: tl.int64,
) -> None:
    """Waits until all ranks have ended their last call, and compares this one's `label`.

    All puts of that call have arrived by then, so their sources are free too. Signals are never
    reset: each one's goal grows by the size of its chunk.
    """
    ranks: tl.constexpr = ww.size(comm)
    # A fast rank's next label must not replace this one. The last signal only counts the calls.
    bank = ww.expect(comm, CHUNKS * ranks) % 2 * ranks
    for peer in range(ranks):
        ww.put_value(comm, peer, calls, bank + ww.rank(comm), label)
    chunks = tl.arange(0, CHUNKS)
    tl.store(goals + chunks, tl.load(goals + chunks) + chunk_size(chunks, shard, step))
    tl.store(next_tile, 0)
    ww.barrier(comm, 0)
    for peer in range(ranks):
        if tl.load(ww.local(calls) + bank + peer) != label:
            ww.fail(comm, "rank {} has made another call, or has another shape or type", peer)


@triton.jit
def product(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    k: tl.tensor,
    TRANSPOSED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> tl.tensor:
    """Returns one tile. The descriptors give zeros past the matrices' edges."""
    total = tl.zeros([TILE_M, TILE_N], tl.float32)
    for at in range(0, k, TILE_K):
        if TRANSPOSED:
            total = tl.dot(a.load([row, at]), b.load([column, at]).T, total)
        else:
            total = tl.dot(a.load([row, at]), b.load([at, column]), total)
    return total.to(a.dtype)


@triton.jit
def locate(
    index: tl.tensor, ranks: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """Returns the rank, row and column of tile `index` among those of `ranks` ranks.

    The ranks take turns, each with `GROUP` rows of tiles, whose columns come one after another.
    """
    first = index // (GROUP * tiles_n * ranks) * GROUP
    rows, rest = tl.minimum(GROUP, tiles_m - first), index - first * tiles_n * ranks
    within = rest % (rows * tiles_n)
    return rest // (rows * tiles_n), first + within % rows, within // rows


@triton.jit
def send_shard(
    comm: warpwire.DevComm,
    window: warpwire.Window,
    shard: tl.tensor,
    step: tl.tensor,
    senders: tl.tensor,
    PIECE: tl.constexpr,
    CONTEXTS: tl.constexpr,
) -> None:
    """Puts this program's pieces of the rank's shard. All peers get the first chunk first."""
    ranks: tl.constexpr = ww.size(comm)
    me, program, pieces = ww.rank(comm), tl.program_id(0), tl.cdiv(step, PIECE)
    for piece in range(program, tl.cdiv(shard, step) * pieces, senders):
        chunk, start = piece // pieces, piece % pieces * PIECE
        count = tl.minimum(PIECE, chunk_size(chunk, shard, step) - start)
        at, signal = me * shard + chunk * step + start, me * CHUNKS + chunk
        if count > 0:
            for ahead in range(1, ranks):
                peer, context = (me + ahead) % ranks, program % CONTEXTS
                ww.put(
                    comm,
                    peer,
                    window,
                    at,
                    window,
                    at,
                    count,
                    signal=signal,
                    add=count,
                    weak=True,
                    context=context,
                )


@triton.jit
def await_chunk(
    comm: warpwire.DevComm, goals: tl.tensor, sender: tl.tensor, chunk: tl.tensor
) -> None:
    if sender != ww.rank(comm):
        ww.wait(comm, sender * CHUNKS + chunk, tl.load(goals + chunk), peer=sender)


@triton.jit
def await_shards(comm: warpwire.DevComm, goals: tl.tensor, chunks: tl.tensor) -> None:
    for chunk in range(chunks):
        for sender in range(ww.size(comm)):
            await_chunk(comm, goals, sender, chunk)


@triton.jit(do_not_specialize=["m", "chunk_rows", "senders"])
def all_gather_matmul(
    comm: warpwire.DevComm,
    window: warpwire.Window,
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    output: tl.tensor,
    goals: tl.tensor,
    next_tile: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    pitch: tl.int64,
    chunk_rows: tl.tensor,
    senders: tl.tensor,
    PIECE: tl.constexpr,
    CONTEXTS: tl.constexpr,
    NETWORKED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """`a` describes `window`, which has this rank's shard already, in rows of `pitch` elements."""
    ranks: tl.constexpr = ww.size(comm)
    me, program = ww.rank(comm), tl.program_id(0)
    if program < senders:
        send_shard(comm, window, m * pitch, chunk_rows * pitch, senders, PIECE, CONTEXTS)
    # Over TCP, it is a waiting program that delivers what arrives.
    if NETWORKED and program == 0:
        await_shards(comm, goals, tl.cdiv(m, chunk_rows))

    tiles_m, tiles_n = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    own, index, arrived = tiles_m * tiles_n, tl.atomic_add(next_tile, 1, sem="relaxed"), -1
    while index < ranks * own:
        # This rank's own rows come first, and then the others' as they arrive.
        is_own = index < own
        turn, tile_m, tile_n = locate(
            tl.where(is_own, index, index - own),
            tl.where(is_own, 1, ranks - 1),
            tiles_m,
            tiles_n,
            GROUP,
        )
        sender, row = tl.where(is_own, me, (me + ranks - 1 - turn) % ranks), tile_m * TILE_M
        if sender * CHUNKS + row // chunk_rows != arrived:
            await_chunk(comm, goals, sender, row // chunk_rows)
            arrived = sender * CHUNKS + row // chunk_rows
        tile = product(a, b, sender * m + row, tile_n * TILE_N, k, TRANSPOSED, TILE_M, TILE_N)
        rows, columns = row + tl.arange(0, TILE_M), tile_n * TILE_N + tl.arange(0, TILE_N)
        at = (sender * m + rows).to(tl.int64)[:, None] * n + columns[None, :]
        tl.store(output + at, tile, (rows < m)[:, None] & (columns < n)[None, :])
        index = tl.atomic_add(next_tile, 1, sem="relaxed")
    if program == 0:
        await_shards(comm, goals, tl.cdiv(m, chunk_rows))


@triton.jit
def locate_run(
    comm: warpwire.DevComm,
    index: tl.tensor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tuple:
    """Returns the owner of run `index`, its first tile's row and column, and its tiles.

    This rank's own rows come last, while the others' travel.
    """
    ranks: tl.constexpr = ww.size(comm)
    me, runs_n = ww.rank(comm), tl.cdiv(tiles_n, RUN)
    is_own = index >= (ranks - 1) * tiles_m * runs_n
    among = tl.where(is_own, index % (tiles_m * runs_n), index)
    turn, tile_m, run = locate(among, tl.where(is_own, 1, ranks - 1), tiles_m, runs_n, GROUP)
    owner = tl.where(is_own, me, (me + 1 + turn) % ranks)
    return owner, tile_m, run * RUN, tl.minimum(RUN, tiles_n - run * RUN)


@triton.jit(do_not_specialize=["m", "n", "k", "senders"])
def matmul_scatter(
    comm: warpwire.DevComm,
    window: warpwire.Window,
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    next_tile: tl.tensor,
    finished: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    senders: tl.tensor,
    CONTEXTS: tl.constexpr,
    NETWORKED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Sends each tile to the rank that owns its rows. A program takes `RUN` tiles side by side.

    `window` has all tiles of each sender, one after another. With a network, as much again follows
    for the tiles that are on their way to each owner. A put waits for room, so the first `senders`
    programs make them all, for the runs that the others mark as `finished`.
    """
    ranks: tl.constexpr = ww.size(comm)
    SIZE: tl.constexpr = TILE_M * TILE_N
    me, program = ww.rank(comm), tl.program_id(0)
    tiles_m, tiles_n = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    tiles, own = tiles_m * tiles_n, tiles_m * tl.cdiv(tiles_n, RUN)

    index = ranks * own
    if (program >= senders) | (tl.num_programs(0) == 1):
        index = tl.atomic_add(next_tile, 1, sem="relaxed")
    while index < ranks * own:
        owner, tile_m, tile_n, count = locate_run(comm, index, tiles_m, tiles_n, GROUP, RUN)
        is_direct = ww.is_direct(comm, owner)
        holder, part = tl.where(is_direct, owner, me), tl.where(is_direct, me, ranks + owner)
        start = (part * tiles + tile_m * tiles_n + tile_n).to(tl.int64) * SIZE
        to, row = ww.on(comm, holder, window, start, count * SIZE), owner * m + tile_m * TILE_M
        for step in range(count):
            tile = product(a, b, row, (tile_n + step) * TILE_N, k, TRANSPOSED, TILE_M, TILE_N)
            within = tl.arange(0, TILE_M)[:, None] * TILE_N + tl.arange(0, TILE_N)[None, :]
            tl.store(to + step * SIZE + within, tile)
        if NETWORKED:
            tl.debug_barrier()
            tl.atomic_xchg(finished + index, 1, sem="release")
        index = tl.atomic_add(next_tile, 1, sem="relaxed")

    if NETWORKED and program < senders:
        for sent in range(program, (ranks - 1) * own, senders):
            owner, tile_m, tile_n, count = locate_run(comm, sent, tiles_m, tiles_n, GROUP, RUN)
            if not ww.is_direct(comm, owner):
                # The programs that multiply wait for nothing, so this ends.
                while tl.atomic_add(finished + sent, 0, sem="acquire") == 0:
                    ww.progress(comm)
                place = tile_m * tiles_n + tile_n
                there = (me * tiles + place).to(tl.int64) * SIZE
                here = ((ranks + owner) * tiles + place).to(tl.int64) * SIZE
                context = program % CONTEXTS
                ww.put(comm, owner, window, there, window, here, count * SIZE, context=context)


@triton.jit
def meet(comm: warpwire.DevComm) -> None:
    """After this, every rank's tiles have arrived."""
    ww.barrier(comm, 0)


@triton.jit(do_not_specialize=["m"])
def add_up(
    parts: tl.tensor,
    output: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    RANKS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    """Adds up some rows of the ranks' versions of a tile, in rank order, and rounds once."""
    place, tiles, tiles_n = tl.program_id(0), tl.num_programs(0), tl.cdiv(n, TILE_N)
    rows, columns = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, TILE_N)
    part = (
        parts + place.to(tl.int64) * (TILE_M * TILE_N) + rows[:, None] * TILE_N + columns[None, :]
    )
    total = tl.load(part).to(tl.float32)
    for _ in tl.static_range(1, RANKS):
        part += tiles.to(tl.int64) * (TILE_M * TILE_N)
        total += tl.load(part).to(tl.float32)
    rows, columns = place // tiles_n * TILE_M + rows, place % tiles_n * TILE_N + columns
    at = rows.to(tl.int64)[:, None] * n + columns[None, :]
    tl.store(output + at, total, (rows < m)[:, None] & (columns < n)[None, :])
