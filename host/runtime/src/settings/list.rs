//! Every setting, in the order of the manual. `NAME` is the variable `WARPWIRE_NAME`, and its comment
//! is its help.

use std::path::PathBuf;

use warpwire_bootstrap::MAX_RANKS;
use warpwire_bootstrap::variables::{FROM_KEY_FILE, FROM_LAUNCHER};
use warpwire_proxy::transport::tcp::InterfaceFilter;
use warpwire_rdma::{NicFilter, PartitionKey};

use super::declared::{Spec, declare};
use super::types::{
    Algorithm, Arch, CliqueName, Connecting, DeviceKind, DoorbellMode, Exchange, Milliseconds,
    NvlinkReach, Off, On, OnFault, OrAuto, PeerAccess, PortCount, Staging,
};
use crate::route::Route;

declare! {
    /// Where kernels run. `auto` is a GPU if there is one.
    DEVICE: OrAuto<DeviceKind> = Spec::of("auto, cuda or cpu").default("auto").shared();
    /// The deadline of each wait and collective call.
    TIMEOUT_MS: Milliseconds = Spec::of("milliseconds").default("30000");
    /// What follows a kernel's fault on a stream that another library can reach. With `exit`, the stream
    /// stops there, and the process ends unless it waits for the stream through warpwire within a second.
    ON_FAULT: OnFault = Spec::of("exit or continue").default("exit");
    /// The most shared memory that a block may have. 101376 gives any GPU, or the emulator, the limit of an L40S.
    SHARED_BYTES: usize = Spec::between(16 << 10, 1 << 20).otherwise("the GPU's");

    /// This process's rank.
    RANK: usize = Spec::between(0, MAX_RANKS - 1).otherwise(FROM_LAUNCHER).environment_only();
    /// How many ranks the job has.
    WORLD_SIZE: usize =
        Spec::between(1, MAX_RANKS).otherwise(FROM_LAUNCHER).environment_only().shared();
    /// Where rank 0 listens: on that address if it is numeric or `localhost`, else on all.
    ROOT: String = Spec::of("host:port").otherwise(FROM_LAUNCHER).environment_only();
    /// The secret that admits a rank, in place of the key file. Make it long and random.
    JOB_KEY: String =
        Spec::of("text").otherwise(FROM_KEY_FILE).environment_only().shared().secret();

    /// Treats the ranks as this many hosts, which use the network. In a smaller group, each rank is one.
    HOSTS: usize = Spec::between(1, MAX_RANKS).default("1").shared();
    /// How far NVLink makes ranks direct peers: within a `host`, a `clique` of hosts, or all cliques of a `domain`.
    NVLINK: NvlinkReach = Spec::of("host, clique or domain").default("clique").shared();
    /// Treats the ranks of a host as if their GPUs had peer access with `no-atomics`, or `none` at all.
    PEER_ACCESS: PeerAccess = Spec::of("auto, no-atomics or none").default("auto").shared();
    /// Pretends that this rank is in that NVLink domain and clique, as in `1:0`. It joins pretend hosts too.
    CLIQUE: CliqueName = Spec::of("domain:clique").otherwise("the GPU's");
    /// With `off`, no window gets a multicast address.
    MULTIMEM: OrAuto<Off> = Spec::of("auto or off").default("auto").shared();
    /// The route between hosts. `auto` is the plugin if there is one; else it tries fabric, verbs and then tcp.
    NET: OrAuto<Route> = Spec::of("auto or a route").default("auto").shared();
    /// The interfaces of the TCP route, best first, as in `ib0,eth*,10.0.0.0/8,^docker*`.
    INTERFACES: InterfaceFilter =
        Spec::of("list").otherwise("all, or loopback on one machine").or(&["all"]);
    /// Threads that serve a rank's contexts. Context `c` goes to thread `c` modulo this.
    PROXY_THREADS: usize = Spec::between(1, 64).default("1").shared();
    /// Sockets to each peer, for each proxy thread.
    TCP_SOCKETS: usize = Spec::between(1, 17).otherwise("5 or 7; 3 on the emulator").shared();
    /// When the TCP and verbs routes connect two ranks. `auto` is at the start in a job of up to 32 ranks, and else on use.
    CONNECT: OrAuto<Connecting> = Spec::of("auto, at-start or on-use").default("auto").shared();
    /// With `always`, the proxy's transfers pass through pinned staging even where the NIC, or on the
    /// emulator the CPU, could reach the windows. That turns GPUDirect RDMA off. With `gpu`, the emulator stages
    /// what a GPU would.
    STAGING: OrAuto<Staging> = Spec::of("auto, gpu or always").default("auto");
    /// The staging of each devcomm: pinned, or with GDAKI on the GPU.
    STAGING_BYTES: usize = Spec::between(8 << 10, 1 << 30).default("8388608");

    /// The algorithm of every collective that it can serve, unless the program names one.
    ALGORITHM: OrAuto<Algorithm> = Spec::of("auto or an algorithm").default("auto").shared();
    /// The file of link figures that `warpwire tune` writes. Collectives are planned by rank 0's.
    LINKS: PathBuf = Spec::of("path").otherwise("~/.warpwire/links.json");
    /// How MoE decode crosses hosts, unless the program says. With masking it is always flat.
    MOE_DECODE: OrAuto<Exchange> = Spec::of("auto, flat or hierarchical").default("auto").shared();

    /// The shared library of a transport plugin.
    PLUGIN: String = Spec::of("path").otherwise("none").switch();
    /// What is passed to it.
    PLUGIN_OPTIONS: String = Spec::of("text").otherwise("none");

    /// The RDMA devices or ports that a rank may use, as in `mlx5_0:1,mlx5_*,^mlx5_3`. Each GPU gets one of
    /// the nearest.
    NICS: NicFilter = Spec::of("list").otherwise("all");
    /// How many ports carry a rank's puts. With `auto`, on the verbs route a second one stands by, and carries
    /// half of each large put if it is no other GPU's; the fabric route takes all of a GPU's. With 1 none stands by.
    PORTS: OrAuto<PortCount> = Spec::of("auto, 1 or 2").default("auto").shared();
    /// With `off`, the verbs route takes no out-of-order queue pairs, even where all NICs have them.
    OUT_OF_ORDER: OrAuto<Off> = Spec::of("auto or off").default("auto");
    /// How many queue pairs share each large put on the verbs route. There is at least one for each port that carries puts.
    QUEUE_PAIRS: usize = Spec::between(1, 16).otherwise("1 for each port, or 2 if out of order").shared();
    /// The InfiniBand partition, as in `0x8001`.
    PKEY: PartitionKey = Spec::of("hexadecimal").otherwise("the first with full membership");
    /// The index of the port's address.
    GID_INDEX: usize = Spec::between(0, 255).otherwise("RoCE v2, routable, and IPv4 first");
    /// The traffic class of a devcomm that names none.
    TRAFFIC_CLASS: usize = Spec::between(0, 255).default("0");
    /// InfiniBand's service level. On RoCE, its low three bits are the Ethernet priority.
    SERVICE_LEVEL: usize = Spec::between(0, 15).otherwise("0, or on InfiniBand a devcomm's traffic class");
    /// The reads and adds that a queue pair has in flight, up to the NIC's limit and the peer's.
    MAX_RD_ATOMIC: usize = Spec::between(1, 128).default("16");
    /// The reads and adds that a queue pair answers at once, up to the NIC's limit.
    MAX_DEST_RD_ATOMIC: usize = Spec::between(1, 128).default("16");
    /// A NIC sends a packet again after 4.096 µs times two to this power.
    RDMA_TIMEOUT: usize = Spec::between(1, 31).otherwise("17; 20 with GDAKI");
    /// How often it does. Soft-RoCE takes 7 to mean for ever.
    RDMA_RETRIES: usize = Spec::between(0, 7).otherwise("6; 7 with GDAKI");
    /// How long the verbs route waits for a link to come back, after its last retry. Zero is not at all.
    RECOVERY_MS: usize = Spec::between(0, 86_400_000).default("30000");
    /// Who rings GDAKI's doorbells. `auto` is the GPU if it can map them.
    DOORBELL: OrAuto<DoorbellMode> = Spec::of("auto, gpu or cpu").default("auto");
    /// The library of the RDMA routes.
    VERBS_LIBRARY: String = Spec::of("path").default("libibverbs.so.1");
    /// The library that GDAKI and out-of-order queue pairs need too.
    MLX5_LIBRARY: String = Spec::of("path").default("libmlx5.so.1");
    /// The library of the fabric route.
    FABRIC_LIBRARY: String = Spec::of("path").default("libfabric.so.1");
    /// Its provider, such as `efa`, `cxi` or `tcp`. If this is set, `auto` tries that route on any machine.
    FABRIC_PROVIDER: String = Spec::of("name").otherwise("that of the NICs, or libfabric's first").shared();

    /// Turns the race checker on. Kernels then run on the emulator, and the ranks must be threads of one process.
    CHECK: On = Spec::of("1 or 0").otherwise("off").switch().shared();
    /// Turns chaos mode on, with this seed; `0` is off too. All ranks have one, or none.
    CHAOS: u64 = Spec::of("integer").otherwise("off").switch();
    /// The seed of the emulator's schedule.
    SEED: u64 = Spec::of("integer").otherwise("that of chaos mode, or 0");
    /// The faults and quirks of the software NIC, as in `late-reads,fail=0x13@100`.
    SOFTNIC: warpwire_softnic::Options = Spec::of("list").switch();
    /// What the `warpwire` command and the Python package log: a level, or a list of `target=level`.
    LOG: String = Spec::of("text").default("warn").environment_only();

    /// Where the inspector writes Prometheus metrics. `{rank}` and `{pid}` are expanded.
    METRICS: String = Spec::of("path").otherwise("off").switch();
    /// Where it writes a timeline in Chrome's format, likewise.
    TRACE: String = Spec::of("path").otherwise("off").switch();
    /// How many of its latest events a rank keeps for the timeline.
    TRACE_EVENTS: usize = Spec::between(16, 1 << 22).default("65536");
    /// How often the inspector writes its files. It also does at close.
    INSPECTOR_INTERVAL_MS: Milliseconds = Spec::of("milliseconds").default("10000");

    /// At build time: the one architecture for which every crate makes PTX. At run time, `sm_80` makes a later
    /// GPU run the code of an A100.
    ARCH: Arch = Spec::of("sm_80 or sm_90").otherwise("both").environment_only();
    /// At build time: the architectures to make cubins for, as in `sm_90,sm_100`, or `none`. `auto` is sm_80,
    /// sm_90, sm_100 and sm_120, if ptxas is installed.
    CUBINS: String = Spec::of("auto, none or a list").default("auto").environment_only();
    /// At build time: rust-src's `library` folder.
    RUST_SRC: PathBuf = Spec::of("path").otherwise("the toolchain's").environment_only();
}
