"""Builds the C programs of this folder against the C package, and runs each of their scenarios."""

import os
import re
import shutil
import sys

import pytest
from package import (
    CUDA,
    DROP_IN,
    HERE,
    NVIDIA,
    ON_GPU,
    PACKAGE,
    ROUTES,
    WARNINGS,
    on_warpwire,
    run,
    scenarios,
)


def exported(library):
    return {
        line.split()[-1] for line in run("nm", "-D", "--defined-only", library).stdout.splitlines()
    }


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """They are linked against NVIDIA's library if that has all their symbols, as a user's are."""
    folder = tmp_path_factory.mktemp("programs")
    if ON_GPU:
        cuda = ["-DON_GPU", f"-I{CUDA}/include", f"-L{CUDA}/lib64", "-lcudart", DROP_IN]
        cuda += [f"-Wl,-rpath,{CUDA}/lib64"]
    else:
        cuda = [f"-I{HERE}/without_cuda", NVIDIA / "lib/libnccl.so.2"]
    for name in ["nccl_calls", "nccl_lifecycle"]:
        headers = [f"-I{PACKAGE}/include", f"-I{NVIDIA}/include"]
        run(
            "cc",
            *WARNINGS,
            "-O1",
            *headers,
            HERE / f"{name}.c",
            *cuda,
            "-pthread",
            "-o",
            folder / name,
        )
    flags = run(
        "pkg-config", "--cflags", "--libs", "warpwire", PKG_CONFIG_PATH=f"{PACKAGE}/lib/pkgconfig"
    )
    run("cc", *WARNINGS, HERE / "api.c", *flags.stdout.split(), "-o", folder / "api")
    return folder


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("program", "scenario"), scenarios("nccl_calls") + scenarios("nccl_lifecycle")
)
def test_nccl(programs, program, scenario, route):
    log = on_warpwire(programs / program, scenario, NCCL_DEBUG="INFO", **ROUTES[route]).stderr
    assert "stands in for NCCL" in log
    connected = re.findall(r"connected rank \d+ of (\d+) .*routes=(.*)", log)
    assert connected or program == "nccl_lifecycle"
    for ranks, routes in connected:
        assert ("tcp" in routes) == (route == "tcp" and ranks != "1")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("policy", ["2", "efficiency|zero"])
def test_every_collective_is_right_with_no_ctas(programs, policy, route):
    on_warpwire(
        programs / "nccl_calls", "every_collective", NCCL_CTA_POLICY=policy, **ROUTES[route]
    )


def test_an_unknown_cta_policy_is_refused(programs):
    with pytest.raises(AssertionError, match="NCCL_CTA_POLICY"):
        on_warpwire(programs / "nccl_calls", "every_collective", NCCL_CTA_POLICY="few")


@pytest.mark.parametrize("hosts", ["1", "2"])
@pytest.mark.parametrize(("program", "scenario"), scenarios("api"))
def test_api(programs, program, scenario, hosts):
    variables = {"WARPWIRE_INTERFACES": "lo", "WARPWIRE_HOSTS": hosts}
    run(programs / program, scenario, LD_LIBRARY_PATH=f"{PACKAGE}/lib", **variables)


def test_cmake_finds_the_package_and_the_header_is_cpp_too(tmp_path):
    run("cmake", "-S", HERE, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={PACKAGE}")
    run("cmake", "--build", tmp_path)
    run(tmp_path / "api", "handles_and_parameters")
    run(
        "c++",
        *WARNINGS,
        "-fsyntax-only",
        f"-I{PACKAGE}/include",
        "-include",
        "warpwire.h",
        "-xc++",
        os.devnull,
    )


def test_every_symbol_of_nccl_is_there_and_neither_library_has_the_others():
    ours, theirs = exported(DROP_IN), exported(NVIDIA / "lib/libnccl.so.2")
    wanted = {name for name in theirs if re.match("p?nccl[A-Z]", name)}
    assert "ncclAllReduce" in wanted
    assert wanted - ours == set()
    assert "warpwire_comm_rank" in exported(PACKAGE / "lib/libwarpwire.so") - ours
    assert not wanted & exported(PACKAGE / "lib/libwarpwire.so")
    assert "libnccl" not in run("ldd", DROP_IN).stdout


def test_the_command_preloads_from_any_folder_and_keeps_other_preloads(tmp_path):
    library = tmp_path / "my packages/libnccl.so.2"
    library.parent.mkdir()
    shutil.copy(DROP_IN, library)
    script = """import ctypes, os
ctypes.CDLL(None).ncclParamDumpAll()
print(os.environ["LD_PRELOAD"], os.environ["VLLM_NCCL_SO_PATH"], sep="\\n")"""
    command = (
        PACKAGE / "bin/warpwire",
        "nccl",
        "--library",
        library,
        "--",
        sys.executable,
        "-c",
        script,
    )
    done = run(*command, LD_PRELOAD="libm.so.6", NCCL_IB_TC="106")
    assert done.stdout.splitlines() == ["libnccl.so.2:libm.so.6", str(library)]
    assert "WARPWIRE_TRAFFIC_CLASS=106" in done.stderr


def test_the_log_goes_where_nccl_would_write_it(programs, tmp_path):
    variables = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{tmp_path}/%p.log"}
    done = on_warpwire(programs / "nccl_calls", "suspend_and_resume", **variables)
    assert len(done.stderr.splitlines()) == 2
    assert ["connected rank" in log.read_text() for log in tmp_path.iterdir()] == [True, True]


def test_the_manuals_program_runs_under_the_launcher(tmp_path):
    page = (HERE.parents[1] / "docs/c.md").read_text()
    (tmp_path / "sum.c").write_text(page.split("```c\n")[1].split("```")[0])
    library = [
        f"-I{PACKAGE}/include",
        f"-L{PACKAGE}/lib",
        "-lwarpwire",
        f"-Wl,-rpath,{PACKAGE}/lib",
    ]
    run("cc", *WARNINGS, tmp_path / "sum.c", *library, "-o", tmp_path / "sum")
    printed = run(PACKAGE / "bin/warpwire", "run", "-n", "3", "--", tmp_path / "sum").stdout
    assert printed == "there are 3 ranks\n" * 3
