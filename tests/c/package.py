"""The C package under test, and how its programs are run."""

import os
import re
import subprocess
from pathlib import Path

import nvidia.nccl

HERE = Path(__file__).parent
PACKAGE = Path(os.environ["WARPWIRE_TEST_PACKAGE"])
NVIDIA = Path(nvidia.nccl.__path__[0])
DROP_IN = PACKAGE / "lib/warpwire/libnccl.so.2"
ON_GPU = os.environ.setdefault("WARPWIRE_DEVICE", "cpu") == "cuda"
CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo"}
ROUTES = {"direct": {}, "tcp": {"NCCL_P2P_DISABLE": "1", "NCCL_NET": "Socket"}}
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def run(*command, **variables):
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=170
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def scenarios(program):
    source = next(HERE.glob(f"{program}.c*")).read_text()
    if not ON_GPU:
        source = re.sub(r"#ifdef ON_GPU\n\s*\{.*?#endif", "", source, flags=re.DOTALL)
    return [(program, name) for name in re.findall(r'\{"(\w+)", \d, \1\}', source)]


def on_warpwire(*command, **variables):
    return run(PACKAGE / "bin/warpwire", "nccl", "--", *command, **LOOPBACK | variables)
