//! The ways to reach a peer.

use std::fmt;
use std::str::FromStr;

use warpwire_bootstrap::{Error, Result, error};

/// How a rank's puts reach a peer. NCCL calls these transports, and GIN backends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Route {
    /// The calling threads store into the peer's mapped memory, as within NCCL's LSA team.
    Direct,
    /// Like [`Tcp`](Self::Tcp), through shared host memory, between ranks of one host. Like NCCL's SHM transport.
    Shm,
    /// Kernels write descriptors into a ring, and a CPU thread sends them over TCP.
    Tcp,
    /// Kernels write descriptors into a ring, and a CPU thread posts them to an RDMA NIC, like NCCL's GIN proxy.
    Verbs,
    /// [`Verbs`](Self::Verbs) on the software NIC, for tests and development on one machine.
    VerbsSoft,
    /// Kernels write a ConnectX's work requests and ring its doorbell, like NCCL's GDAKI and NVSHMEM's IBGDA.
    Gdaki,
    /// [`Gdaki`](Self::Gdaki) on the software NIC, for tests and development on one machine.
    GdakiSoft,
    /// Like [`Tcp`](Self::Tcp), over a [transport of your own](warpwire_proxy::transport::plugin).
    Plugin,
    /// Kernels write descriptors into a ring, and a CPU thread posts them to libfabric, for AWS's EFA or Slingshot.
    Fabric,
}

const NAMES: &[(Route, &str)] = &[
    (Route::Direct, "direct"),
    (Route::Shm, "shm"),
    (Route::Tcp, "tcp"),
    (Route::Verbs, "verbs"),
    (Route::VerbsSoft, "verbs-soft"),
    (Route::Gdaki, "gdaki"),
    (Route::GdakiSoft, "gdaki-soft"),
    (Route::Plugin, "plugin"),
    (Route::Fabric, "fabric"),
];

impl Route {
    pub(crate) fn is_verbs(self) -> bool {
        matches!(self, Self::Verbs | Self::VerbsSoft)
    }

    pub(crate) fn is_gdaki(self) -> bool {
        matches!(self, Self::Gdaki | Self::GdakiSoft)
    }

    pub(crate) fn is_soft(self) -> bool {
        matches!(self, Self::VerbsSoft | Self::GdakiSoft)
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for Route {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = NAMES.iter().find(|(_, name)| *name == text);
        found.map(|(route, _)| *route).ok_or_else(|| {
            let names: Vec<_> = NAMES.iter().map(|(_, name)| *name).collect();
            error!(Invalid, "the routes are {}", names.join(", "))
        })
    }
}
