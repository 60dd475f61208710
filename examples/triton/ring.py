"""Each rank sends its numbers to the next. Run it with `warpwire run -n 2 -- python ring.py`."""

import torch
import triton
import triton.language as tl

import warpwire
import warpwire.triton as ww


@triton.jit
def ring(comm: warpwire.DevComm, inbox: warpwire.Window, x: torch.Tensor, N: tl.constexpr) -> None:
    ww.barrier(comm, 0)  # Every rank has finished with its inbox.
    ww.put(comm, (ww.rank(comm) + 1) % ww.size(comm), inbox, 0, x, 0, N, signal=0)
    ww.wait(comm, 0, ww.expect(comm, 0))
    ww.flush(comm)  # Now x may change.
    tl.store(x + tl.arange(0, N), tl.load(ww.local(inbox) + tl.arange(0, N)))


if __name__ == "__main__":
    with warpwire.Communicator.from_env() as comm:
        torch.cuda.set_device(comm.device)
        devcomm, inbox = comm.devcomm(signals=1, barriers=1), comm.window("inbox", 256, "float32")
        x = torch.full([256], float(comm.rank), device=comm.device)
        ring[(1,)](devcomm, inbox, x, 256)
        comm.synchronize()
        print(f"rank {comm.rank} got {x[0]:g}")
