# Sourced by scripts/rdma/guest. Unpacks QEMU, a kernel and the verbs tools from Debian's packages
# into .tools/rdma. It needs no root, and changes nothing else: installing QEMU can remove packages.

rig=$tools/rdma
packages=(qemu-system-x86 busybox-static iproute2 ibverbs-providers perftest)
# In the order of loading.
modules=(llc stp bridge netfs 9pnet 9pnet_virtio 9p crc32_generic udp_tunnel ip6_udp_tunnel ib_core ib_uverbs
    rdma_rxe veth sch_netem sch_tbf)

# download [APT OPTION...]: the kernel, and what installing the packages would add, into this folder.
download() {
    local kernel missing
    # Before 6.12, Soft-RoCE's largest message is 8 MiB.
    kernel=$(for name in linux-image-6.12-amd64 linux-image-amd64; do
        apt-cache "$@" depends $name 2>/dev/null || true
    done | awk '/Depends: linux-image/ && !found++ { print $2 }')
    [ -n "$kernel" ] &&
        missing=$(apt-get "$@" --simulate --no-install-recommends install "${packages[@]}") &&
        apt-get "$@" -qq -o APT::Sandbox::User="$(id -un)" download "$kernel" "${packages[@]}" \
            $(awk '/^Inst/ { print $2 }' <<<"$missing")
}

unpack() {
    local package module wanted=()
    download 2>/dev/null || {
        # The system's package lists are missing or stale.
        local private=(-o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/lists")
        mkdir -p lists/partial
        apt-get "${private[@]}" -qq -o APT::Sandbox::User="$(id -un)" update && download "${private[@]}"
    } || fail "apt-get could not download a kernel and ${packages[*]}"

    mkdir -p root kernel initramfs/modules
    for package in *.deb; do
        [[ $package == linux-image-* ]] || dpkg-deb --extract "$package" root
    done
    for module in "${modules[@]}"; do wanted+=("*/$module.ko*"); done
    dpkg-deb --fsys-tarfile linux-image-*.deb |
        tar -x -C kernel --wildcards --transform 's,.*/,,' '*/vmlinuz-*' "${wanted[@]}"
    mv kernel/vmlinuz-* vmlinuz
    find root -path '*/bin/busybox' -type f -exec cp {} initramfs/busybox \;
    for module in "${modules[@]}"; do
        initramfs/busybox xzcat "kernel/$module.ko.xz" >"initramfs/modules/$module.ko"
    done
    printf '%s\n' "${modules[@]}" >initramfs/modules/order
    rm -rf kernel lists ./*.deb
}

need_rig() {
    local wanted="${packages[*]} ${modules[*]}"
    [ "$(cat "$rig/complete" 2>/dev/null)" = "$wanted" ] && return
    [ "$(uname -m)" = x86_64 ] && have apt-get ||
        fail "the Soft-RoCE guest is made from Debian's packages, so it needs Debian 12 or later on x86-64"
    echo "warpwire: unpacking QEMU and a kernel into .tools" >&2
    rm -rf "$rig"
    mkdir -p "$rig"
    (cd "$rig" && unpack) >&2
    echo "$wanted" >"$rig/complete"
}
