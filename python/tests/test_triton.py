"""Kernels in Triton. With no GPU, they are only compiled."""

import functools
import runpy
import subprocess
import sys
from pathlib import Path

import foreign_contract as contract
import pytest
import torch
from support import DEVICE, ROOT, on_comm, processes, same

import warpwire

triton = pytest.importorskip("triton", minversion="3.6")
import triton.language as tl  # noqa: E402
import triton_contract as kernels  # noqa: E402
from without_gpu import compile_only  # noqa: E402

import warpwire.triton as ww  # noqa: E402

ON_A_GPU = pytest.mark.skipif(DEVICE != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
EXAMPLE = ROOT / "examples/triton/ring.py"


class Triton:
    source = Path(kernels.__file__)

    def __init__(self, comm):
        self.comm = comm

    def launch(self, name, devcomm, *arguments, blocks=1):
        getattr(kernels, name)[(blocks,)](devcomm, *arguments)

    def check(self, found, wanted):
        if self.comm.device != "cpu":
            self.comm.synchronize()
            same(found, wanted)


def whole_contract(comm):
    for case in contract.CASES + contract.FAULTS:
        case(comm, Triton(comm))
    with contract.sparing_the_software_nic(comm):
        with_pytorch(comm, Triton(comm))
    contract.a_dead_peer_is_named(comm, Triton(comm))


@triton.autotune(
    [
        triton.Config({"PIECE": piece}, num_warps=warps)
        for piece, warps in [(1, 1), (512, 2), (4096, 8)]
    ],
    key=["count"],
)
@triton.jit
def pass_on(comm, inbox, x, y, count, PIECE: tl.constexpr):
    me, at = tl.program_id(0), tl.program_id(0) * PIECE + tl.arange(0, PIECE)
    ww.barrier(comm, me)
    ww.put(comm, kernels.neighbours(comm)[0], inbox, me * PIECE, x, me * PIECE, PIECE, signal=me)
    ww.wait(comm, me, ww.expect(comm, me))
    tl.store(y + at, tl.load(ww.local(inbox) + at))
    ww.flush(comm)


def with_pytorch(comm, language):
    devcomm, inbox = comm.devcomm(signals=8, barriers=8), comm.window("inbox", 4096, "float32")
    x = torch.full([4096], float(comm.rank), device=comm.device)
    before = torch.full_like(x, (comm.rank - 1) % comm.size)

    def shift(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        pass_on[lambda meta: (4096 // meta["PIECE"],)](devcomm, inbox, x, y, count=4096)
        return y

    language.check(shift(x), before)
    # The first configuration has too many programs to be resident.
    assert pass_on.best_config.kwargs["PIECE"] > 1
    assert len(set(comm.all_gather(str(pass_on.best_config).encode()))) == 1

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = shift(x)
    for step in range(1, 4):
        x += 1
        graph.replay()
        language.check(y, before + step)

    language.check(torch.compile(lambda x: 2 * shift(x + 1))(x), 2 * (before + 4))
    operator = torch.library.custom_op("test::shift", shift, mutates_args=())
    operator.register_fake(torch.empty_like)
    language.check(
        torch.compile(lambda x: 2 * operator(x + 1), fullgraph=True)(x), 2 * (before + 4)
    )

    # A kernel that never waits can have any grid.
    small = comm.window("small", 4, "int32")
    language.launch("send", devcomm, small, small[2:], 2, blocks=1000)
    comm.synchronize()


@ON_A_GPU
@pytest.mark.timeout(300)
@pytest.mark.parametrize("route", contract.ROUTES)
def test_the_contract_holds_also_with_autotuning_graphs_and_torch_compile(route):
    ranks, options = contract.ROUTES[route]
    processes(ranks, on_comm(whole_contract, **options), dying=[1])


@ON_A_GPU
def test_the_first_kernel_runs(capfd):
    subprocess.run(
        [sys.executable, "-m", "warpwire", "run", "-n", "2", "--", sys.executable, EXAMPLE],
        check=True,
    )
    assert sorted(capfd.readouterr().out.splitlines()) == ["rank 0 got 1", "rank 1 got 0"]


def test_the_manual_shows_the_first_kernel_whole():
    assert EXAMPLE.read_text() in (ROOT / "docs/triton.md").read_text()
    assert len(EXAMPLE.read_text().splitlines()) < 30


def compile_all(arch, comm):
    compiled, language = compile_only(arch), Triton(comm)
    if comm.rank != 0:
        language.launch = lambda *_, **__: None
    for case in contract.CASES:
        case(comm, language)
    devcomm, memory = comm.devcomm(signals=1, barriers=1), comm.window("memory", 256, "float32")
    language.launch("send", devcomm, memory, memory, 8)
    language.launch("misuse", devcomm, memory, torch.zeros(1), 0, 0)
    if comm.rank == 0:
        runpy.run_path(str(EXAMPLE))["ring"][(1,)](devcomm, memory, torch.zeros(256), 256)
    comm.barrier()
    return sorted(compiled)


@pytest.mark.parametrize(("route", "arch"), [("direct", 80), ("tcp", 90), ("gdaki-soft", 100)])
def test_every_kernel_compiles_to_a_cubin(route, arch):
    options = contract.ROUTES[route][1] | {"device": "cpu"}
    names = processes(2, on_comm(functools.partial(compile_all, arch), **options))[0]
    assert names == [
        "counting",
        "misuse",
        "ordering",
        "ring",
        "send",
        "sum_and_spread",
        "take_turns",
        "teams",
        "transfer",
        "values",
    ]


@triton.jit
def mistake(comm, ints, floats, x, WHICH: tl.constexpr):
    if WHICH == 0:
        ww.put(comm, 0, ints, 0, floats, 0, 1)
    if WHICH == 1:
        ww.put(comm, 0, x, 0, floats, 0, 1)
    if WHICH == 2:
        ww.signal(comm, tl.arange(0, 2), 0)
    if WHICH == 3:
        ww.wait(ints, 0, 1)
    if WHICH == 4:
        ww.barrier(comm, 0, team="node")
    if WHICH == 5:
        ww.fail(comm, "{} and {}", 1)
    if WHICH == 6:
        ww.put(comm, 0, floats, 0.5, x, 0, 1)


def mistakes(comm):
    arguments = (
        comm.devcomm(),
        *(comm.window("w", 4, one) for one in ("int32", "float32")),
        torch.zeros(4),
    )
    with pytest.raises(warpwire.UnavailableError, match="need a GPU"):
        mistake[(1,)](*arguments, -1)
    with pytest.raises(warpwire.InvalidError, match="`mistake` has no DevComm"):
        mistake[(1,)](0, *arguments[1:], -1)
    compile_only()
    for which, words in enumerate(
        [
            "`to` has elements of int32, and `source` of fp32",
            "`to` must be a Window",
            "with scalars",
            "must be a DevComm",
            "team is 'node'",
            "one `{}` for each",
            "is an integer, and not fp32",
        ]
    ):
        with pytest.raises(triton.CompilationError, match=words):
            mistake[(1,)](*arguments, which)


def test_mistakes_are_refused_with_their_cause():
    processes(1, on_comm(mistakes, device="cpu"))
