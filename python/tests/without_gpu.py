"""Has Triton compile each kernel that is launched, and run none."""

import triton
from triton.backends.compiler import GPUTarget

import warpwire.triton  # noqa: F401


class Driver:
    def __init__(self, arch):
        self.get_current_target = lambda: GPUTarget("cuda", arch, 32)
        self.get_current_device = lambda: arch
        self.get_current_stream = lambda _: 0


def compile_only(arch=90):
    """Returns a dict that gets the compiled kernels by name. It takes a process of its own."""
    triton.runtime.driver.set_active(Driver(arch))
    run, kernels = triton.JITFunction.run, {}

    def compile_it(self, *args, warmup, **kwargs):
        kernel = kernels[self.__name__] = run(self, *args, warmup=True, **kwargs)
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        # Triton counts on all shared memory being its own, from the first byte.
        assert "\n.shared" not in kernel.asm["ptx"]

    triton.JITFunction.run = compile_it
    return kernels
