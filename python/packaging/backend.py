"""Builds the wheel. maturin makes one library, so this first builds libnccl.so.2 for it to pack.

pip uses it as the build backend. As a script, it takes the arguments of `maturin build`.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

LIBRARY = Path("python/warpwire/lib/libnccl.so.2")


def build_library(maturin_arguments: Sequence[str], profile: str) -> None:
    """Builds the library as maturin will the native module, and puts it into the package."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--profile", default=profile)
    parser.add_argument("--release", dest="profile", action="store_const", const="release")
    parser.add_argument("--target")
    parser.add_argument("--zig", action="store_true")
    parser.add_argument("--compatibility", default="")
    given, _ = parser.parse_known_args(maturin_arguments)
    glibc = given.compatibility.removeprefix("manylinux").replace("_", ".") if given.zig else ""
    command = ["cargo-zigbuild" if given.zig else "cargo", "rustc", "--locked"]
    command += ["--package", "warpwire-nccl", "--profile", given.profile]
    command += ["--target", given.target + glibc] if given.target else []
    command += ["--message-format", "json-render-diagnostics", "--", "-C", "strip=symbols"]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    files = [file for line in lines for file in json.loads(line).get("filenames", [])]
    LIBRARY.parent.mkdir(exist_ok=True)
    shutil.copy(next(file for file in files if file.endswith("/libnccl.so")), LIBRARY)


def build_wheel(folder: str, config_settings: Any = None, metadata_directory: Any = None) -> str:
    """PEP 517's hook."""
    build_library(maturin.get_maturin_pep517_args(config_settings), "release")
    try:
        return maturin.build_wheel(folder, config_settings, metadata_directory)
    finally:
        LIBRARY.unlink()


def build_editable(folder: str, config_settings: Any = None, metadata_directory: Any = None) -> str:
    """PEP 660's hook. The library stays in the source tree, as the native module does."""
    build_library(maturin.get_maturin_pep517_args(config_settings), "release")
    return maturin.build_editable(folder, config_settings, metadata_directory)


if __name__ == "__main__":
    build_library(sys.argv[1:], "dev")
    try:
        sys.exit(subprocess.call(["maturin", "build", *sys.argv[1:]]))
    finally:
        LIBRARY.unlink()
