# Sourced by the other scripts, from the repository's root. What they install goes into .tools,
# unless it says otherwise.

tools=$PWD/.tools

fail() {
    echo "warpwire: $*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

# conda_install FOLDER PACKAGE: the one package, without its dependencies.
conda_install() {
    echo "warpwire: installing $2 into .tools" >&2
    micromamba create --yes --quiet --no-deps --override-channels --channel conda-forge \
        --prefix "$tools/$1" "$2" >&2
}

need_rust() {
    have cargo || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    have cargo || fail "cargo is not installed; get Rust 1.95 or later from https://rustup.rs"
}

# Sets rust_src to the compiler's `library` folder. Without one, only the emulator can be built.
need_rust_src() {
    local version
    version=$(rustc --version | cut -d' ' -f2)
    local in_toolchain installed=$tools/rust-src-$version/lib/rustlib/src/rust/library
    in_toolchain=$(rustc --print sysroot)/lib/rustlib/src/rust/library
    for rust_src in "$in_toolchain" "${WARPWIRE_RUST_SRC:-}"; do
        [ -f "$rust_src/core/Cargo.toml" ] && return
    done
    # .cargo/config.toml names this link. It must never lead to another compiler's source.
    rust_src=$tools/rust-src
    if [ -f "$installed/core/Cargo.toml" ] ||
        { have micromamba && conda_install "rust-src-$version" "rust-src=$version"; }; then
        [ "$(readlink "$rust_src")" = "$installed" ] || ln -sfn "$installed" "$rust_src"
        return
    fi
    rm -f "$rust_src"
    rust_src=$in_toolchain
    have rustup && rustup component add rust-src >&2
}

need_linters() {
    cargo fmt --version >/dev/null 2>&1 && cargo clippy --version >/dev/null 2>&1 && return
    rustup component add rustfmt clippy >&2
}

# Puts NVIDIA's assembler first on the PATH. It needs no GPU. 12.9 is the last whose cubins a driver with
# CUDA 12 can load, and it knows Blackwell.
need_ptxas() {
    local folder=$tools/ptxas-12.9
    PATH=$folder/nvidia/cuda_nvcc/bin:$PATH
    [ -x "$folder/nvidia/cuda_nvcc/bin/ptxas" ] ||
        python3 -m pip install --quiet --no-deps --target "$folder" nvidia-cuda-nvcc-cu12==12.9.86 >&2 ||
        fail "ptxas is missing, and pip could not install it"
}

# Sets CUDA_HOME to nvcc and NVRTC, which compile the tests' CUDA C++ with no GPU.
need_nvcc() {
    local folder=$tools/nvcc-13.0
    export CUDA_HOME=$folder/nvidia/cu13
    [ -x "$CUDA_HOME/bin/nvcc" ] ||
        python3 -m pip install --quiet --no-deps --target "$folder" nvidia-{cuda-{nvcc,crt,nvrtc},nvvm}==13.0.88 \
            nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85 >&2 ||
        fail "nvcc is missing, and pip could not install it"
    ln -sfn lib "$CUDA_HOME/lib64"
}

# need_target TRIPLE: lets cargo build for another CPU.
need_target() {
    local version sysroot flags=CARGO_TARGET_${1//-/_}_RUSTFLAGS
    version=$(rustc --version | cut -d' ' -f2) sysroot=$tools/rust-std-$1-$version
    [ -d "$(rustc --print target-libdir --target "$1")" ] && return
    if [ -d "$sysroot" ] || { have micromamba && conda_install "rust-std-$1-$version" "rust-std-$1=$version"; }; then
        export "${flags^^}=--sysroot=$sysroot"
    else
        rustup target add "$1" >&2 || fail "neither micromamba nor rustup could install Rust's library for $1"
    fi
}

# need_system_packages WHY PACKAGE...: installs them, by Debian's names, for the whole machine.
need_system_packages() {
    local why=$1 as_root=()
    shift
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    echo "warpwire: installing $*" >&2
    { have apt-get && "${as_root[@]}" apt-get update --quiet &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
            apt-get install --quiet --yes --no-install-recommends "$@"; } >&2 ||
        fail "$why need $* (Debian's names), and apt-get could not install that"
}

# need_python REQUIREMENT...: installs them into .tools/venv, and puts that first on the PATH.
need_python() {
    [ -x "$tools/venv/bin/uv" ] ||
        { python3 -m venv "$tools/venv" && "$tools/venv/bin/pip" install --quiet uv; } >&2 ||
        fail "the Python package needs python3, version 3.10 or later, with its venv module"
    PATH=$tools/venv/bin:$PATH
    uv pip install --quiet --system-certs --python "$tools/venv" "$@" >&2
}

# The launcher tests run mpirun and make network namespaces. These are system packages.
need_launchers() {
    local packages=()
    PATH=$PATH:/usr/sbin:/sbin
    have mpirun.openmpi || have ompi_info || packages+=(openmpi-bin)
    have ip || packages+=(iproute2)
    { have unshare && have nsenter; } || packages+=(util-linux)
    [ ${#packages[@]} -eq 0 ] || need_system_packages "the launcher tests" "${packages[@]}"
}

need_libfabric() {
    PATH=$PATH:/usr/sbin:/sbin ldconfig --print-cache | grep 'libfabric\.so\.1' >/dev/null ||
        need_system_packages "the tests of the fabric route" libfabric1
}

# own_package_lists FOLDER: makes it afresh, and sets `own` to options with which apt needs no root.
own_package_lists() {
    rm -rf "$1"
    mkdir -p "$1"/{lists/partial,cache}
    own=(-o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1/cache" -o APT::Sandbox::User="$(id -un)")
    apt-get "${own[@]}" --quiet=2 update >&2 || fail "apt-get cannot fetch its package lists"
}

# Takes promtool out of Debian's prometheus package. Installing that would start a server.
need_promtool() {
    local scratch=$tools/promtool.new own
    have promtool || [ -d "$tools/promtool" ] && return
    have apt-get || fail "the test of the metrics needs promtool, from Prometheus, on the PATH"
    echo "warpwire: unpacking promtool into .tools" >&2
    own_package_lists "$scratch"
    (cd "$scratch" && apt-get "${own[@]}" --quiet=2 download prometheus &&
        dpkg-deb --fsys-tarfile prometheus_*.deb | tar --extract --one-top-level=root ./usr/bin/promtool) >&2 ||
        fail "the test of the metrics needs promtool, and apt-get could not fetch prometheus"
    mv "$scratch/root" "$tools/promtool"
    rm -rf "$scratch"
}

# The oracle tests read rdma-core's and the kernel's mlx5 headers, from Debian's packages.
need_mlx5_headers() {
    local folder=$tools/mlx5-headers scratch=$tools/mlx5-headers.new kernel package own
    [ -d "$folder" ] && return
    have apt-get || fail "the oracle tests need infiniband/ of rdma-core and linux/mlx5/ of Linux 6.12 or later in $folder"
    echo "warpwire: unpacking the mlx5 headers into .tools" >&2
    own_package_lists "$scratch"
    mkdir -p "$scratch/include/linux"
    kernel=$(apt-cache "${own[@]}" search --names-only '^linux-headers-[0-9].*-common$' | cut -d' ' -f1 | sort -V | tail -n 1)
    (cd "$scratch" && apt-get "${own[@]}" --quiet=2 download libibverbs-dev "${kernel:-linux-headers-common}") >&2 ||
        fail "the oracle tests need Debian's libibverbs-dev and linux-headers-*-common, and apt-get could not fetch them"
    for package in "$scratch"/*.deb; do
        dpkg-deb --extract "$package" "$scratch/root"
    done
    mv "$scratch"/root/usr/include/infiniband "$scratch/include/"
    mv "$scratch"/root/usr/src/*/include/linux/mlx5 "$scratch/include/linux/"
    mv "$scratch/include" "$folder"
    rm -rf "$scratch"
}

# json_paths PATTERN: from cargo's JSON messages on stdin, the string that follows each match.
json_paths() {
    grep -o "$1\"[^\"]*\"" | sed 's/.*"\([^"]*\)"$/\1/'
}
