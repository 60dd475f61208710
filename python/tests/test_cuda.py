"""Kernels in CUDA C++, through NVRTC. tests/c compiles them with no GPU."""

from pathlib import Path

import foreign_contract as contract
import pytest
import torch
from support import DEVICE, on_comm, processes, same

import warpwire
import warpwire.cuda

ON_A_GPU = pytest.mark.skipif(DEVICE != "cuda", reason="needs WARPWIRE_DEVICE=cuda")


class Cuda:
    source = Path(__file__).with_name("contract.cu")

    def __init__(self, comm):
        self.comm, self.group, self.threads = comm, "block", 128
        self.module = warpwire.cuda.compile(
            comm, self.source.read_text(), filename=self.source.name
        )

    def launch(self, name, devcomm, *arguments, blocks=1):
        kernel = self.module.function(f"{name}_{self.group}")
        devcomm.launch(kernel, *arguments, blocks=blocks, threads=self.threads)

    def check(self, found, wanted):
        self.comm.synchronize()
        same(found, wanted)


def whole_contract(comm):
    cuda = Cuda(comm)
    for cuda.group in "thread", "warp", "block":
        for case in contract.CASES + contract.FAULTS:
            case(comm, cuda)
    for cuda.threads in 1024, (5, 3, 3), 20:
        for case in contract.CASES:
            case(comm, cuda)
    graphs(comm, cuda)
    contract.a_dead_peer_is_named(comm, cuda)


def graphs(comm, cuda):
    devcomm, wrong = comm.devcomm(signals=1, barriers=1), contract.zeros(comm, 1, torch.int32)
    (inbox, found), (source, _) = (contract.window(comm, 999, "int32") for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cuda.launch("ordering", devcomm, inbox, source, wrong, 2, 999)
    for _ in range(3):
        found.zero_()
        comm.synchronize()
        comm.barrier()
        graph.replay()
        cuda.check(found, torch.full_like(found, 2000 + (comm.rank - 1) % comm.size))
    cuda.check(wrong, torch.zeros_like(wrong))


@ON_A_GPU
@pytest.mark.parametrize("route", contract.ROUTES)
def test_the_contract_holds_for_blocks_warps_and_threads(route):
    ranks, options = contract.ROUTES[route]
    processes(ranks, on_comm(whole_contract, **options), dying=[1])


def refusals(comm):
    import cupy

    cuda, devcomm = Cuda(comm), comm.devcomm(barriers=1)
    cuda.group, cuda.threads = "warp", 20
    cuda.launch("teams", devcomm, comm.window("marks", 1, "int32"), contract.zeros(comm, 5))
    with pytest.raises(
        warpwire.KernelError, match="last warp of a block of 20 threads is not whole"
    ):
        comm.synchronize()

    other = """__device__ int warpwire_abi_version;
        extern "C" __global__ void old() { warpwire_abi_version++; }"""
    module = warpwire.cuda.Module(comm, cupy.cuda.compiler.compile_using_nvrtc(other)[0])
    with pytest.raises(warpwire.InvalidError, match=r"`old` was linked .* another version"):
        comm.devcomm().launch(module.function("old"), blocks=1, threads=32)


@ON_A_GPU
def test_a_partial_warp_and_another_version_are_refused():
    processes(1, on_comm(refusals))


def test_the_emulator_is_refused():
    def compile_it(comm):
        with pytest.raises(warpwire.UnavailableError, match="need a GPU"):
            warpwire.cuda.compile(comm, "")

    warpwire.run_threads(1, compile_it, device="cpu")
