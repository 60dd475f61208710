"""Builds the wheel. maturin makes one library, so this first builds the rest for it to pack.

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

LIB, INCLUDE = Path("python/warpwire/lib"), Path("python/warpwire/include")


def cargo(command: Sequence[str], flags: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Runs a build, with `flags` for its last crate, and returns its messages."""
    command = [*command, "--locked", "--message-format", "json-render-diagnostics", *flags]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return [json.loads(line) for line in lines]


def build_functions() -> None:
    """Puts the device functions and their headers into the package."""
    messages = cargo(["cargo", "check", "--package", "warpwire-ffi"])
    built = next(one for one in messages if "out_dir" in one and "/warpwire-ffi-" in one["out_dir"])
    for file in Path(built["out_dir"]).glob("warpwire_device_sm_*"):
        shutil.copy(file, LIB)
    shutil.copytree("device/ffi/include", INCLUDE, dirs_exist_ok=True)


def build_parts(maturin_arguments: Sequence[str], profile: str) -> None:
    LIB.mkdir(exist_ok=True)
    build_library(maturin_arguments, profile)
    build_functions()


def remove_parts() -> None:
    shutil.rmtree(LIB)
    shutil.rmtree(INCLUDE)


def build_library(maturin_arguments: Sequence[str], profile: str) -> None:
    """Builds libnccl.so.2 as maturin will the native module, and puts it into the package."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--profile", default=profile)
    parser.add_argument("--release", dest="profile", action="store_const", const="release")
    parser.add_argument("--target")
    parser.add_argument("--zig", action="store_true")
    parser.add_argument("--compatibility", default="")
    given, _ = parser.parse_known_args(maturin_arguments)
    glibc = given.compatibility.removeprefix("manylinux").replace("_", ".") if given.zig else ""
    command = ["cargo-zigbuild" if given.zig else "cargo", "rustc"]
    command += ["--package", "warpwire-nccl", "--profile", given.profile]
    command += ["--target", given.target + glibc] if given.target else []
    messages = cargo(command, ["--", "-C", "strip=symbols"])
    files = [file for message in messages for file in message.get("filenames", [])]
    shutil.copy(next(file for file in files if file.endswith("/libnccl.so")), LIB / "libnccl.so.2")


def build_wheel(folder: str, config_settings: Any = None, metadata_directory: Any = None) -> str:
    """PEP 517's hook."""
    build_parts(maturin.get_maturin_pep517_args(config_settings), "release")
    try:
        return maturin.build_wheel(folder, config_settings, metadata_directory)
    finally:
        remove_parts()


def build_editable(folder: str, config_settings: Any = None, metadata_directory: Any = None) -> str:
    """PEP 660's hook. The parts stay in the source tree, as the native module does."""
    build_parts(maturin.get_maturin_pep517_args(config_settings), "release")
    return maturin.build_editable(folder, config_settings, metadata_directory)


if __name__ == "__main__":
    build_parts(sys.argv[1:], "dev")
    try:
        sys.exit(subprocess.call(["maturin", "build", *sys.argv[1:]]))
    finally:
        remove_parts()
