//! The two fabrics. A NIC is known by one 16-bit number, its LID, of which GIDs and MACs are made.

use warpwire_rdma::sys::{IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2};

use super::refusal::{Result, refusal, require};

pub(super) const GID_TABLE_LEN: u32 = 8;
/// The most devices on one fabric.
pub(super) const MOST_PORTS: usize = 8;
pub(super) const DEVICES: usize = MOST_PORTS * Fabric::ALL.len();
pub(super) const LIDS: std::ops::Range<u16> = 1..0xc000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fabric {
    Roce,
    InfiniBand,
}

/// Where a queue pair or an address handle is told to send.
pub(super) struct Path {
    pub(super) lid: u16,
    pub(super) global: Option<Global>,
}

pub(super) struct Global {
    pub(super) gid: [u8; 16],
    pub(super) source_index: u32,
    pub(super) hop_limit: u8,
}

pub(super) fn mac(lid: u16) -> [u8; 6] {
    let [high, low] = lid.to_be_bytes();
    [0x02, 0x77, 0x77, 0x01, high, low]
}

impl Fabric {
    pub(super) const ALL: [Self; 2] = [Self::Roce, Self::InfiniBand];

    /// The devices belong to the fabrics in turn.
    pub(super) fn of(device: usize) -> Self {
        Self::ALL[device % Self::ALL.len()]
    }

    /// As `ibv_mtu` and DEVX encode it. RoCE's is that of a 1,500-byte link.
    pub(super) fn active_mtu(self) -> u32 {
        match self {
            Self::Roce => warpwire_rdma::sys::IBV_MTU_1024,
            Self::InfiniBand => warpwire_rdma::sys::IBV_MTU_4096,
        }
    }

    /// An entry of the GID table and its type, laid out as mlx5 does: each address twice, v1 first.
    pub(super) fn gid(self, lid: u16, index: u32) -> Option<([u8; 16], u32)> {
        let [high, low] = lid.to_be_bytes();
        let link_local = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0x77, 0x77, 0xff, 0xfe, 1, high, low];
        // The range that is set aside for tests. Nothing is ever sent to it.
        let ipv4 = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 198, 18, high, low];
        match (self, index) {
            (Self::InfiniBand, 0) => Some((link_local, IBV_GID_TYPE_IB)),
            (Self::Roce, 0) => Some((link_local, IBV_GID_TYPE_ROCE_V1)),
            (Self::Roce, 1) => Some((link_local, IBV_GID_TYPE_ROCE_V2)),
            (Self::Roce, 2) => Some((ipv4, IBV_GID_TYPE_ROCE_V1)),
            (Self::Roce, 3) => Some((ipv4, IBV_GID_TYPE_ROCE_V2)),
            _ => None,
        }
    }

    /// The LID of the NIC that `path` leads to.
    pub(super) fn resolve(self, path: &Path) -> Result<u16> {
        let lid = match (self, &path.global) {
            (Self::InfiniBand, _) => path.lid,
            (Self::Roce, Some(global)) => u16::from_be_bytes([global.gid[14], global.gid[15]]),
            (Self::Roce, None) => return Err(refusal!(EINVAL, "RoCE needs a global route")),
        };
        require!(LIDS.contains(&lid), "the path leads to no NIC: its LID is {lid:#x}");
        if let Some(Global { gid, source_index, hop_limit }) = path.global {
            let entry = self.gid(lid, source_index);
            let (expected, kind) =
                entry.ok_or_else(|| refusal!(EINVAL, "GID {source_index} is empty"))?;
            require!(kind != IBV_GID_TYPE_ROCE_V1, "GID {source_index} is RoCE v1, not v2");
            require!(ETIMEDOUT: gid == expected, "GID {source_index} cannot reach {gid:02x?}");
            require!(hop_limit > 0 || self == Self::InfiniBand, "the hop limit is 0");
        }
        Ok(lid)
    }
}
