//! A work request, whether it was posted through verbs or read from a send ring.

use warpwire_rdma::sys::*;

use super::memory::Span;
use super::refusal::{Result, refusal, require};

pub(super) const SLOT_BYTES: usize = 64;
const INLINE: u32 = 1 << 31;
const SIGNALLED: u8 = 0x08;

/// How a work request ended, as a CQE says it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Syndrome(pub(super) u8);

impl Syndrome {
    pub(super) const NONE: Self = Self(0);
    pub(super) const LOCAL_LENGTH: Self = Self(0x01);
    pub(super) const LOCAL_OPERATION: Self = Self(0x02);
    pub(super) const LOCAL_PROTECTION: Self = Self(0x04);
    pub(super) const FLUSHED: Self = Self(0x05);
    pub(super) const BAD_RESPONSE: Self = Self(0x10);
    pub(super) const INVALID_REQUEST: Self = Self(0x12);
    pub(super) const REMOTE_ACCESS: Self = Self(0x13);
    pub(super) const RETRIES_EXHAUSTED: Self = Self(0x15);

    /// As libmlx5 translates it.
    pub(super) fn status(self) -> ibv_wc_status {
        match self {
            Self::NONE => IBV_WC_SUCCESS,
            Self::LOCAL_LENGTH => IBV_WC_LOC_LEN_ERR,
            Self::LOCAL_OPERATION => IBV_WC_LOC_QP_OP_ERR,
            Self::LOCAL_PROTECTION => IBV_WC_LOC_PROT_ERR,
            Self::FLUSHED => IBV_WC_WR_FLUSH_ERR,
            Self(0x06) => IBV_WC_MW_BIND_ERR,
            Self::BAD_RESPONSE => IBV_WC_BAD_RESP_ERR,
            Self(0x11) => IBV_WC_LOC_ACCESS_ERR,
            Self::INVALID_REQUEST => IBV_WC_REM_INV_REQ_ERR,
            Self::REMOTE_ACCESS => IBV_WC_REM_ACCESS_ERR,
            Self(0x14) => IBV_WC_REM_OP_ERR,
            Self::RETRIES_EXHAUSTED => IBV_WC_RETRY_EXC_ERR,
            Self(0x16) => IBV_WC_RNR_RETRY_EXC_ERR,
            Self(0x22) => IBV_WC_REM_ABORT_ERR,
            _ => IBV_WC_GENERAL_ERR,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Opcode {
    #[default]
    Nop = 0x00,
    Write = 0x08,
    Read = 0x10,
    CompareSwap = 0x11,
    Add = 0x12,
    Dump = 0x23,
}

impl Opcode {
    pub(super) fn decode(byte: u8) -> Option<Self> {
        let all = [Self::Nop, Self::Write, Self::Read, Self::CompareSwap, Self::Add, Self::Dump];
        all.into_iter().find(|opcode| *opcode as u8 == byte)
    }

    /// Whether its answer carries data. These count against `max_rd_atomic`.
    pub(super) fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    pub(super) fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::Add)
    }

    pub(super) fn is_local(self) -> bool {
        matches!(self, Self::Nop | Self::Dump)
    }
}

#[derive(Default)]
pub(super) struct Work {
    /// The `wr_id`, or the index of the slot.
    pub(super) id: u64,
    pub(super) opcode: Opcode,
    pub(super) signalled: bool,
    /// It starts only when every read and add before it has been answered.
    pub(super) fenced: bool,
    /// Of an inline write, only the length counts.
    pub(super) local: Span,
    pub(super) inline: Option<Vec<u8>>,
    pub(super) remote_key: u32,
    pub(super) remote_address: u64,
    /// What an atomic adds or stores, and what it compares with.
    pub(super) operands: [u64; 2],
    pub(super) started: bool,
    pub(super) sent_bytes: u32,
    pub(super) lose_ack: bool,
    pub(super) outcome: Option<Syndrome>,
}

/// Reads big-endian fields, one after the other.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn next(&mut self, bytes: usize) -> u64 {
        let (field, rest) = self.0.split_at(bytes);
        self.0 = rest;
        field.iter().fold(0, |value, byte| value << 8 | u64::from(*byte))
    }

    fn data_segment(&mut self) -> Result<Span> {
        let (bytes, key, address) = (self.next(4) as u32, self.next(4) as u32, self.next(8));
        require!(bytes & INLINE == 0, "only a write can be inline");
        require!(bytes != 0, "the length is 0, which means 2 GiB");
        Ok(Span { key, address, bytes })
    }
}

impl Work {
    /// Decodes slot `index` of queue pair `qpn`.
    pub(super) fn decode(slot: &[u8; SLOT_BYTES], qpn: u32, index: u16) -> Result<Self> {
        let mut fields = Fields(slot);
        let (opmod, named_index, opcode) = (fields.next(1), fields.next(2), fields.next(1) as u8);
        let (named_qpn, ds, reserved) = (fields.next(3), fields.next(1), fields.next(3));
        let (flags, immediate) = (fields.next(1) as u8, fields.next(4));
        require!(named_index == u64::from(index), "its ctrl has the index {named_index}");
        require!(named_qpn == u64::from(qpn), "its ctrl has the QPN {named_qpn:#x}");
        require!(opmod | reserved | immediate == 0, "its ctrl has reserved bytes that are not 0");
        require!(flags & 0x1f & !SIGNALLED == 0 && flags >> 5 <= 4, "fm_ce_se is {flags:#x}");
        let opcode = Opcode::decode(opcode)
            .ok_or_else(|| refusal!(EINVAL, "the opcode {opcode:#x} is not supported"))?;

        let mut work = Self {
            id: index.into(),
            opcode,
            signalled: flags & SIGNALLED != 0,
            // The small fence, 0x20, waits only for local operations.
            fenced: flags >> 5 >= 2,
            ..Self::default()
        };
        if !opcode.is_local() {
            (work.remote_address, work.remote_key) = (fields.next(8), fields.next(4) as u32);
            require!(fields.next(4) == 0, "its raddr has reserved bytes that are not 0");
        }
        if opcode.is_atomic() {
            work.operands = [fields.next(8), fields.next(8)];
            require!(
                opcode != Opcode::Add || work.operands[1] == 0,
                "an add has something to compare with"
            );
        }
        if opcode == Opcode::Write && fields.0[0] >> 7 != 0 {
            work.local.bytes = fields.next(4) as u32 & !INLINE;
            let bytes = work.local.bytes as usize;
            require!((1..=fields.0.len()).contains(&bytes), "{bytes} bytes cannot be inline");
            work.inline = Some(fields.0[..bytes].to_vec());
            fields.0 = &fields.0[bytes..];
        } else if opcode != Opcode::Nop {
            work.local = fields.data_segment()?;
        }
        let segments = (SLOT_BYTES - fields.0.len()).div_ceil(16);
        require!(ds == segments as u64, "ds is {ds}, and this {opcode:?} has {segments} segments");
        Ok(work)
    }
}
