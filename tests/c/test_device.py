"""Builds kernels in CUDA C++ with the flags of `warpwire config`. It takes a GPU to run them."""

import ctypes
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from package import CUDA, HERE, NVIDIA, ON_GPU, PACKAGE, on_warpwire, run, scenarios

ROOT = HERE.parents[1]
CONTRACT = ROOT / "python/tests/contract.cu"
NVCC = [CUDA / "bin/nvcc", "-arch=sm_90", "--Werror=all-warnings"]
HOSTS = {
    "direct": {"WARPWIRE_HOSTS": "1"},
    "tcp": {"WARPWIRE_HOSTS": "2", "WARPWIRE_NET": "tcp"},
    "gdaki-soft": {"WARPWIRE_HOSTS": "2", "WARPWIRE_NET": "gdaki-soft"},
}


def config(*options, package=PACKAGE):
    return shlex.split(run(package / "bin/warpwire", "config", *options).stdout)


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    built = tmp_path_factory.mktemp("functions") / "warpwire_device.o"
    run(*NVCC, *config("--functions", "sm_90"), "-o", built)
    return built


@pytest.fixture(scope="module")
def nccl_device(functions):
    program, flags = functions.with_name("nccl_device"), config("--nccl", "--cflags", "--libs")
    flags += [f"-I{PACKAGE}/include", f"-I{NVIDIA}/include", *["-DON_GPU"] * ON_GPU]
    run(*NVCC, HERE / "nccl_device.cu", functions, *flags, "-o", program)
    return program


@pytest.mark.parametrize("route", HOSTS)
@pytest.mark.parametrize("scenario", [name for _, name in scenarios("nccl_device")])
def test_nccls_device_api(nccl_device, scenario, route):
    on_warpwire(nccl_device, scenario, **HOSTS[route])


def test_the_manuals_kernel_builds_and_runs(functions, tmp_path):
    source, program = ROOT / "examples/cuda/ring.cu", tmp_path / "ring"
    assert source.read_text() in (ROOT / "docs/cuda.md").read_text()
    run(*NVCC, source, functions, *config("--cflags", "--libs"), "-o", program)
    if not ON_GPU:
        pytest.skip("it was built; running it needs WARPWIRE_DEVICE=cuda")
    for variables in HOSTS.values():
        printed = run(PACKAGE / "bin/warpwire", "run", "-n", "2", "--", program, **variables).stdout
        assert sorted(printed.splitlines()) == ["rank 0 got 1", "rank 1 got 0"]


def test_the_contracts_kernels_link_for_any_block_and_need_no_shared_memory(functions, tmp_path):
    run(*NVCC, *config("--cflags"), "-c", CONTRACT, "-o", tmp_path / "kernels.o")
    objects = tmp_path / "kernels.o", functions
    log = run(
        *NVCC, "-dlink", "-cubin", "--resource-usage", *objects, "-o", tmp_path / "all.cubin"
    ).stderr
    usage = [line.split() for line in log.splitlines() if " registers" in line]
    assert len(usage) == 27
    for words in usage:
        assert int(words[words.index("registers,") - 1]) <= 64
        assert words[words.index("smem,") - 2] == "0"


def test_nvrtc_compiles_them_too():
    ctypes.CDLL(next((CUDA / "lib64").glob("libnvrtc-builtins.so.*")))
    nvrtc, program = ctypes.CDLL(next((CUDA / "lib64").glob("libnvrtc.so.*"))), ctypes.c_void_p()
    assert (
        nvrtc.nvrtcCreateProgram(
            ctypes.byref(program), CONTRACT.read_bytes(), b"a.cu", 0, None, None
        )
        == 0
    )
    options = (ctypes.c_char_p * 3)(b"-arch=sm_80", b"-rdc=true", f"-I{PACKAGE}/include".encode())
    status, log = (
        nvrtc.nvrtcCompileProgram(program, 3, options),
        ctypes.create_string_buffer(1 << 20),
    )
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (status, log.value.decode()) == (0, "")


def test_headers_of_another_version_do_not_link(functions, tmp_path):
    shutil.copytree(PACKAGE / "include", tmp_path / "include")
    header = tmp_path / "include/warpwire/functions.h"
    header.write_text(
        header.read_text().replace("_FUNCTION(name) warpwire", "_FUNCTION(name) warpwire9")
    )
    flags = [f"-I{tmp_path}/include", *config("--cflags", "--libs"), "-o", tmp_path / "ring"]
    done = subprocess.run(
        [*NVCC, ROOT / "examples/cuda/ring.cu", functions, *flags], capture_output=True, text=True
    )
    assert "Undefined reference to 'warpwire9" in done.stderr


@pytest.mark.parametrize(("arch", "has_it"), [("sm_80", False), ("sm_90a", True), ("sm_100", True)])
def test_the_functions_have_multimem_where_the_gpu_does(arch, has_it):
    ptx = Path(config("--functions", arch)[-1])
    for file in ptx, ptx.with_suffix(".ll"):
        assert ("multimem.ld_reduce" in file.read_text()) == has_it


def test_the_flags_are_quoted_for_a_shell(tmp_path):
    moved = tmp_path / "my $packages"
    (moved / "include").mkdir(parents=True)
    (moved / "include/warpwire.cuh").touch()
    assert config("--cflags", "--prefix", moved) == ["-rdc", "true", f"-I{moved}/include"]
    done = subprocess.run(
        [PACKAGE / "bin/warpwire", "config", "--functions", "sm_89", "--prefix", moved],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "warpwire_device_sm_80.ptx is missing" in done.stderr
