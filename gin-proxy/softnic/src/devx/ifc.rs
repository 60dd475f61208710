//! The layouts of DEVX commands, under the names of the kernel's `mlx5_ifc.h`.
//!
//! That header leaves four of these fields reserved. Their places are those of NVIDIA's gpunetio:
//! `qpc.dbr_umem_id`, `cqc.dbr_umem_id`, `create_cq_in.cq_umem_offset` and `create_cq_in.cq_umem_id`.
#![allow(non_upper_case_globals, reason = "the header's names")]

use crate::refusal::{Result, refusal, require};

/// A big-endian bit field.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// Its name in the header.
    pub name: &'static str,
    /// The bits before it.
    pub offset: usize,
    /// Its bits.
    pub width: usize,
}

/// A structure, with the fields that the NIC knows.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The header calls it `mlx5_ifc_NAME_bits`.
    pub name: &'static str,
    /// Its size.
    pub bits: usize,
    /// The rest must be zero.
    pub fields: &'static [Field],
}

macro_rules! layouts {
    ($($layout:ident $bits:literal { $($name:ident $offset:literal $width:literal,)* })*) => {
        $(pub(super) mod $layout {
            use super::{Field, Layout};
            $(pub(in super::super) const $name: Field =
                Field { name: stringify!($name), offset: $offset, width: $width };)*
            pub(in super::super) const LAYOUT: Layout =
                Layout { name: stringify!($layout), bits: $bits, fields: &[$($name),*] };
        })*
        /// Every layout that the NIC reads or writes, for comparing with the header.
        pub const LAYOUTS: &[Layout] = &[$($layout::LAYOUT),*];
    };
}

layouts! {
    general_obj_in_cmd_hdr 0x80 { opcode 0x0 16, }
    general_obj_out_cmd_hdr 0x80 { status 0x0 8, }
    create_cq_in 0x880 {
        cq_context 0x80 0x200, cq_umem_offset 0x280 64, cq_umem_id 0x2c0 32, cq_umem_valid 0x2e0 1,
    }
    create_cq_out 0x80 { cqn 0x48 24, }
    cqc 0x200 {
        dbr_umem_valid 0x6 1, oi 0xe 1, dbr_umem_id 0x20 32, log_cq_size 0x63 5, uar_page 0x68 24,
        c_eqn_or_apu_element 0xa0 32, dbr_addr 0x1c0 64,
    }
    create_qp_in 0x880 {
        qpc 0xc0 0x740, wq_umem_offset 0x800 64, wq_umem_id 0x840 32, wq_umem_valid 0x860 1,
    }
    create_qp_out 0x80 { qpn 0x48 24, }
    rst2init_qp_in 0x880 { qpn 0x48 24, qpc 0xc0 0x740, }
    init2rtr_qp_in 0x880 { qpn 0x48 24, opt_param_mask 0x80 32, qpc 0xc0 0x740, }
    rtr2rts_qp_in 0x880 { qpn 0x48 24, opt_param_mask 0x80 32, qpc 0xc0 0x740, }
    qp_2err_in 0x80 { qpn 0x48 24, }
    qp_2rst_in 0x80 { qpn 0x48 24, }
    qpc 0x740 {
        pm_state 0x13 2, pd 0x28 24, mtu 0x40 3, log_msg_max 0x43 5, log_sq_size 0x51 4,
        ts_format 0x58 2, uar_page 0x68 24, user_index 0x88 24, remote_qpn 0xa8 24,
        primary_address_path 0xc0 0x160, log_ack_req_freq 0x380 4, log_sra_max 0x388 3,
        retry_count 0x38d 3, rnr_retry 0x390 3, next_send_psn 0x3c8 24, cqn_snd 0x3e8 24,
        log_rra_max 0x488 3, atomic_mode 0x48c 4, rre 0x490 1, rwe 0x491 1, rae 0x492 1,
        min_rnr_nak 0x4a3 5, next_rcv_psn 0x4a8 24, cqn_rcv 0x4e8 24, dbr_addr 0x500 64,
        rq_type 0x565 3, dbr_umem_valid 0x683 1, dbr_umem_id 0x720 32,
    }
    ads 0x160 {
        pkey_index 0x10 16, grh 0x28 1, rlid 0x30 16, ack_timeout 0x40 5, src_addr_index 0x48 8,
        hop_limit 0x58 8, tclass 0x64 8, flow_label 0x6c 20, rgid_rip 0x80 128, dscp 0x10a 6,
        udp_sport 0x110 16, eth_prio 0x121 3, sl 0x124 4, vhca_port_num 0x128 8,
        rmac_47_32 0x130 16, rmac_31_0 0x140 32,
    }
}

macro_rules! constants {
    ($($name:ident $value:literal,)*) => {
        $(pub(super) const $name: u32 = $value;)*
        /// Every constant that the NIC takes from the kernel's headers, which write `MLX5_` before each.
        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $value)),*];
    };
}

constants! {
    CMD_OP_CREATE_CQ 0x400, CMD_OP_CREATE_QP 0x500,
    CMD_OP_RST2INIT_QP 0x502, CMD_OP_INIT2RTR_QP 0x503, CMD_OP_RTR2RTS_QP 0x504,
    CMD_OP_2ERR_QP 0x507, CMD_OP_2RST_QP 0x50a, QPC_PM_STATE_MIGRATED 3, ZERO_LEN_RQ 3,
    QPC_ATOMIC_MODE_IB_SPEC 1, QPC_ATOMIC_MODE_UP_TO_8B 3,
    QP_OPTPAR_RRE 0x02, QP_OPTPAR_RAE 0x04, QP_OPTPAR_RWE 0x08, QP_OPTPAR_PKEY_INDEX 0x10,
    QP_OPTPAR_RNR_TIMEOUT 0x40, TIMESTAMP_FORMAT_FREE_RUNNING 0, TIMESTAMP_FORMAT_DEFAULT 1,
}

/// `outer + inner` is a field of a structure that is itself a field.
impl std::ops::Add for Field {
    type Output = Self;

    fn add(self, inner: Self) -> Self {
        Self { offset: self.offset + inner.offset, ..inner }
    }
}

impl Field {
    /// Each bit's byte and mask, from the highest on.
    fn bits(self) -> impl DoubleEndedIterator<Item = (usize, u8)> {
        (self.offset..self.offset + self.width).map(|bit| (bit / 8, 0x80 >> (bit % 8)))
    }

    /// Into zeroes.
    pub(super) fn put(self, output: &mut [u8], value: u32) {
        for ((byte, mask), shift) in self.bits().rev().zip(0..32) {
            output[byte] |= mask * (value >> shift & 1) as u8;
        }
    }
}

/// A command. Reading a field clears it, so that what is left at the end was not understood.
pub(super) struct Command(pub(super) Vec<u8>);

impl Command {
    pub(super) fn expect(&self, layout: Layout) -> Result {
        let (name, bytes, given) = (layout.name, layout.bits / 8, self.0.len());
        require!(given == bytes, "{name} has {bytes} bytes, not {given}");
        Ok(())
    }

    pub(super) fn take_wide(&mut self, field: Field) -> u128 {
        field.bits().fold(0, |value, (byte, mask)| {
            let set = self.0[byte] & mask != 0;
            self.0[byte] &= !mask;
            value << 1 | u128::from(set)
        })
    }

    pub(super) fn take(&mut self, field: Field) -> u32 {
        assert!(field.width <= 32);
        self.take_wide(field) as u32
    }

    pub(super) fn take_exactly(&mut self, field: Field, expected: u32) -> Result {
        let value = self.take(field);
        require!(value == expected, "{} is {value:#x}, not {expected:#x}", field.name);
        Ok(())
    }

    pub(super) fn finish(&self) -> Result {
        let Some(byte) = self.0.iter().position(|byte| *byte != 0) else { return Ok(()) };
        let bit = byte * 8 + self.0[byte].leading_zeros() as usize;
        Err(refusal!(EINVAL, "bit {bit:#x} of the command is set, and is reserved or unsupported"))
    }
}
