"""The fused operations against their unfused references."""

import contextlib
import functools
import types

import pytest
import torch
from foreign_contract import ROUTES, has_software_nic, sparing_the_software_nic
from support import DEVICE, noise, on_comm, processes, same

import warpwire
from warpwire.fused import Fused

#: Each rank's rows, and the inner and outer sizes.
SHAPES = [(1, 1, 1), (5, 13, 7), (0, 8, 8), (4, 0, 8), (4, 8, 0)]
SHAPES += [(128, 256, 512), (1100, 200, 300), (130, 72, 1100)] if DEVICE == "cuda" else []


def each_rank(comm, seed, *shape, dtype=torch.bfloat16):
    return [noise(seed + 100 * rank, *shape, dtype=dtype) for rank in range(comm.size)]


def product(x, weight):
    return (x.double() @ weight.double()).to(x.dtype)


def total(parts):
    return sum(part.float() for part in parts).to(parts[0].dtype)


def products_of_any_shape(comm, fused):
    for index, (m, k, n) in enumerate(SHAPES):
        dtype = torch.float16 if index == 1 else torch.bfloat16
        weights = each_rank(comm, 1, k, n, dtype=dtype)
        weight = weights[comm.rank].to(comm.device)
        for weight in weight, weight.T.contiguous().T:  # noqa: B020
            xs = each_rank(comm, index + weight.stride(0), m, k, dtype=dtype)
            found = fused.all_gather_matmul(xs[comm.rank].to(comm.device), weight)
            same(found, product(torch.cat(xs), weights[comm.rank]))

            xs = each_rank(comm, index + weight.stride(0), comm.size * m, k, dtype=dtype)
            found = fused.matmul_reduce_scatter(xs[comm.rank].to(comm.device), weight)
            same(found, total(list(map(product, xs, weights)))[comm.rank * m :][:m])


def gradients(comm, fused):
    def layer(x, up, down):
        return fused.matmul_reduce_scatter(fused.all_gather_matmul(x, up.T).clamp(-1, 1), down)

    # Every sum is a whole number that BF16 holds exactly.
    shapes = (2, 3, 4), (2, 4), (2, 4), (2, 3, 4)
    xs, ups, downs, dys = (
        [one.sign() for one in each_rank(comm, *it)]
        for it in ((i, *s) for i, s in enumerate(shapes))
    )
    exact = [[one.double().requires_grad_() for one in all] for all in (xs, ups, downs)]
    y = sum(
        (torch.cat(exact[0]) @ up.T).clamp(-1, 1) @ down
        for up, down in zip(*exact[1:], strict=True)
    )
    y.backward(torch.cat(dys).double())

    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    for function in layer, torch.compile(layer, fullgraph=True, backend=backend):
        own = [
            all[comm.rank].to(comm.device, copy=True).requires_grad_() for all in (xs, ups, downs)
        ]
        found = function(*own)
        found.backward(dys[comm.rank].to(comm.device))
        same(found.detach().double(), y.detach().chunk(comm.size)[comm.rank])
        for ours, theirs in zip(own, exact, strict=True):
            same(ours.grad.double(), theirs[comm.rank].grad)


def norms(comm, fused):
    for shape, dtype in [
        ((3, 2, 520), torch.bfloat16),
        ((2, 13), torch.float16),
        ((0, 13), torch.float16),
    ]:
        xs = each_rank(comm, 0, *shape, dtype=dtype)
        residual, weight = noise(1, *shape, dtype=dtype), noise(2, shape[-1], dtype=dtype)
        wanted_residual = total(xs) + residual
        wanted = torch.nn.functional.rms_norm(
            wanted_residual.double(), shape[-1:], weight.double(), 1e-5
        )
        arguments = [one.to(comm.device) for one in (xs[comm.rank], residual, weight)]
        for scale in None, torch.tensor([0.01], device=comm.device):
            run = functools.partial(fused.all_reduce_rms_norm, eps=1e-5, scale=scale)
            found, new_residual = torch.compile(run, fullgraph=True, backend="aot_eager")(
                *arguments
            )
            same(new_residual, wanted_residual)
            if scale is None:
                torch.testing.assert_close(found.cpu(), wanted.to(dtype))
            else:
                assert found.dtype == torch.float8_e4m3fn
                scaled = (wanted / 0.01).clamp(-448, 448)
                torch.testing.assert_close(found.cpu().double(), scaled, rtol=1 / 15, atol=0)


def graphs_and_streams(comm, fused):
    x, weight = (
        each_rank(comm, 0, 16, 16)[comm.rank].to(comm.device),
        torch.eye(16, device=comm.device).bfloat16(),
    )

    def layer():
        y = fused.matmul_reduce_scatter(fused.all_gather_matmul(x, weight), weight)
        return y, fused.all_reduce_rms_norm(x, y, weight[0])[1]

    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = layer()
    # The graph keeps the window that this call replaces.
    fused.all_gather_matmul(x.new_zeros(1 << 17, 16), weight)
    for step in range(1, 4):
        x += 1
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        graph.replay()
        with torch.cuda.stream(side):
            eager = layer()
        side.synchronize()
        for y, residual in replayed, eager:
            same(y, comm.size * x)
            same(residual, total(each_rank(comm, 0, 16, 16)) + comm.size * (step + x.cpu()))


def mismatches(comm):
    x = torch.ones(2 + (comm.rank == 1), 8, dtype=torch.bfloat16, device=comm.device)
    for call, words in [
        (lambda fused, x: fused.all_reduce_rms_norm(x, x, x[0]), "rows of Bf16|on the size"),
        (
            lambda fused, x: fused.all_gather_matmul(x, x[:1].T),
            "another shape" if x.is_cuda else "all_gather",
        ),
    ]:
        call(fused := Fused(comm), x[:2])
        if x.is_cuda:
            # The window must not have to grow.
            call(fused, x.new_ones(8, 8))
        # The call itself may find the fault. Even then, only a wait frees a GPU's stream.
        with pytest.raises(warpwire.Error, match=words), contextlib.ExitStack() as finally_:  # noqa: PT012
            finally_.callback(comm.synchronize)
            call(fused, x)


def refusals(comm):
    x = torch.ones(comm.size, 8, dtype=torch.bfloat16, device=comm.device)
    for name, arguments, words in [
        ("all_gather_matmul", (x.float(), x.T.float()), "x is torch.float32"),
        ("all_gather_matmul", (x, x.T.half()), "weight is torch.float16"),
        ("all_gather_matmul", (x, x), r"should be \[rows, ..., k\] and \[k, n\]"),
        ("matmul_reduce_scatter", (x[1:], x.T), "ranks to share"),
        ("all_reduce_rms_norm", (x, x, x), r"\[..., hidden\] twice"),
    ]:
        with pytest.raises(warpwire.InvalidError, match=words):
            getattr(Fused(comm), name)(*arguments)


def everything(comm):
    fused = Fused(comm)
    if has_software_nic(comm):
        with sparing_the_software_nic(comm):
            return products_of_any_shape(comm, fused)
    for case in products_of_any_shape, gradients, norms, *[graphs_and_streams] * (DEVICE == "cuda"):
        case(comm, fused)
    mismatches(comm)
    return refusals(comm)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("route", ROUTES if DEVICE == "cuda" else ["direct"])
def test_each_operation_matches_its_reference(route):
    ranks, options = ROUTES[route]
    processes(ranks + (route == "direct"), on_comm(everything, **options))


def compile_products(arch, comm):
    from without_gpu import compile_only

    from warpwire.fused._products import Products

    compiled, room = compile_only(arch), {80: 163 << 10, 90: 227 << 10}[arch]
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(
        shared_memory_per_block_optin=room
    )
    torch.cuda.device = contextlib.nullcontext
    products, x = Products(comm), torch.zeros(256, 256, dtype=torch.bfloat16)
    products.all_gather_matmul(x, x[:0], x[:128], x.T)
    products.matmul_reduce_scatter(x[:128], x, x)
    for name in "all_gather_matmul", "matmul_scatter":
        assert {80: "mma.sync", 90: "wgmma.mma_async"}[arch] in compiled[name].asm["ptx"]
        assert compiled[name].metadata.shared <= room
    return sorted(compiled)


@pytest.mark.parametrize(("route", "arch"), [("direct", 80), ("tcp", 90)])
def test_the_products_compile_for_tensor_cores(route, arch):
    pytest.importorskip("triton", minversion="3.6")
    options = ROUTES[route][1] | {"device": "cpu"}
    names = processes(2, on_comm(functools.partial(compile_products, arch), **options))[0]
    assert names == ["add_up", "all_gather_matmul", "begin", "matmul_scatter", "meet"]
