//! The fields of the firmware's commands that warpwire sets or reads.
//!
//! A command is a string of bits, most significant first. The tests check each field against the
//! kernel's `mlx5_ifc.h`.

/// A field of a command or of its answer.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// The header's struct, without `mlx5_ifc_` and `_bits`.
    pub command: &'static str,
    /// The path to the field in it.
    pub path: &'static str,
    /// Its first bit.
    pub offset: usize,
    /// How many bits it has.
    pub width: usize,
}

macro_rules! fields {
    ($(#[$doc:meta])* $list:ident: $($command:ident { $($name:ident = $path:literal, $offset:expr, $width:literal;)* })*) => {
        $($(pub(super) const $name: Field =
            Field { command: stringify!($command), path: $path, offset: $offset, width: $width };)*)*
        $(#[$doc])*
        pub const $list: &[Field] = &[$($($name,)*)*];
    };
}

/// Where the contexts start. A queue pair's is at the same place in each command that has one.
const CQC: usize = 0x80;
const QPC: usize = 0xc0;
const PATH: usize = QPC + 0xc0;

fields! {
    /// The fields that the kernel's header names.
    NAMED:
    create_cq_in {
        OPCODE = "opcode", 0, 16;
        CQ_RECORD_VALID = "cq_context.dbr_umem_valid", CQC + 0x6, 1;
        CQ_IGNORE_OVERRUN = "cq_context.oi", CQC + 0xe, 1;
        CQ_LOG_SIZE = "cq_context.log_cq_size", CQC + 0x63, 5;
        CQ_UAR = "cq_context.uar_page", CQC + 0x68, 24;
        CQ_EVENT_QUEUE = "cq_context.c_eqn_or_apu_element", CQC + 0xa0, 32;
        CQ_RECORD_OFFSET = "cq_context.dbr_addr", CQC + 0x1c0, 64;
        CQ_RING_VALID = "cq_umem_valid", 0x2e0, 1;
    }
    create_cq_out {
        STATUS = "status", 0, 8;
        SYNDROME = "syndrome", 0x20, 32;
        NEW_CQ = "cqn", 0x48, 24;
    }
    create_qp_in {
        DOMAIN = "qpc.pd", QPC + 0x28, 24;
        LOG_SQ_SIZE = "qpc.log_sq_size", QPC + 0x51, 4;
        TIMESTAMPS = "qpc.ts_format", QPC + 0x58, 2;
        QP_UAR = "qpc.uar_page", QPC + 0x68, 24;
        SEND_CQ = "qpc.cqn_snd", QPC + 0x3e8, 24;
        QP_RECORD_OFFSET = "qpc.dbr_addr", QPC + 0x500, 64;
        RQ_TYPE = "qpc.rq_type", QPC + 0x565, 3;
        QP_RECORD_VALID = "qpc.dbr_umem_valid", QPC + 0x683, 1;
        QP_RING_OFFSET = "wq_umem_offset", 0x800, 64;
        QP_RING_UMEM = "wq_umem_id", 0x840, 32;
        QP_RING_VALID = "wq_umem_valid", 0x860, 1;
    }
    create_qp_out {
        NEW_QP = "qpn", 0x48, 24;
    }
    rst2init_qp_in {
        QP = "qpn", 0x48, 24;
        MIGRATION = "qpc.pm_state", QPC + 0x13, 2;
        PARTITION = "qpc.primary_address_path.pkey_index", PATH + 0x10, 16;
        PORT = "qpc.primary_address_path.vhca_port_num", PATH + 0x128, 8;
        ATOMIC_MODE = "qpc.atomic_mode", QPC + 0x48c, 4;
        REMOTE_READS = "qpc.rre", QPC + 0x490, 1;
        REMOTE_WRITES = "qpc.rwe", QPC + 0x491, 1;
        REMOTE_ATOMICS = "qpc.rae", QPC + 0x492, 1;
    }
    init2rtr_qp_in {
        OPTIONS = "opt_param_mask", 0x80, 32;
        MTU = "qpc.mtu", QPC + 0x40, 3;
        LOG_MAX_MESSAGE = "qpc.log_msg_max", QPC + 0x43, 5;
        REMOTE_QP = "qpc.remote_qpn", QPC + 0xa8, 24;
        LOG_READS_ANSWERED = "qpc.log_rra_max", QPC + 0x488, 3;
        RNR_TIMER = "qpc.min_rnr_nak", QPC + 0x4a3, 5;
        RECEIVE_PSN = "qpc.next_rcv_psn", QPC + 0x4a8, 24;
        GLOBAL = "qpc.primary_address_path.grh", PATH + 0x28, 1;
        REMOTE_LID = "qpc.primary_address_path.rlid", PATH + 0x30, 16;
        GID_INDEX = "qpc.primary_address_path.src_addr_index", PATH + 0x48, 8;
        HOP_LIMIT = "qpc.primary_address_path.hop_limit", PATH + 0x58, 8;
        TRAFFIC_CLASS = "qpc.primary_address_path.tclass", PATH + 0x64, 8;
        REMOTE_GID = "qpc.primary_address_path.rgid_rip", PATH + 0x80, 128;
        DSCP = "qpc.primary_address_path.dscp", PATH + 0x10a, 6;
        UDP_PORT = "qpc.primary_address_path.udp_sport", PATH + 0x110, 16;
        PRIORITY = "qpc.primary_address_path.eth_prio", PATH + 0x121, 3;
        SERVICE_LEVEL = "qpc.primary_address_path.sl", PATH + 0x124, 4;
        MAC_HIGH = "qpc.primary_address_path.rmac_47_32", PATH + 0x130, 16;
        MAC_LOW = "qpc.primary_address_path.rmac_31_0", PATH + 0x140, 32;
    }
    rtr2rts_qp_in {
        ACK_TIMEOUT = "qpc.primary_address_path.ack_timeout", PATH + 0x40, 5;
        LOG_READS_SENT = "qpc.log_sra_max", QPC + 0x388, 3;
        RETRIES = "qpc.retry_count", QPC + 0x38d, 3;
        RNR_RETRIES = "qpc.rnr_retry", QPC + 0x390, 3;
        SEND_PSN = "qpc.next_send_psn", QPC + 0x3c8, 24;
    }
}

fields! {
    /// The fields that the kernel's header leaves reserved. These are as in NVIDIA's open gpunetio.
    RESERVED:
    create_cq_in {
        CQ_RECORD_UMEM = "cq_context.dbr_umem_id", CQC + 0x20, 32;
        CQ_RING_OFFSET = "cq_umem_offset", 0x280, 64;
        CQ_RING_UMEM = "cq_umem_id", 0x2c0, 32;
    }
    create_qp_in {
        QP_RECORD_UMEM = "qpc.dbr_umem_id", QPC + 0x720, 32;
    }
}

/// The size of each of these commands.
pub const COMMAND_BYTES: usize = 0x110;
/// The size of one that has only an opcode and the number of a queue pair.
pub const BRIEF_COMMAND_BYTES: usize = 0x10;
/// The size of each answer.
pub const ANSWER_BYTES: usize = 0x10;

impl Field {
    /// The byte and mask of each bit, least significant first.
    fn bits(self) -> impl Iterator<Item = (usize, u8)> {
        (self.offset..self.offset + self.width).rev().map(|bit| (bit / 8, 0x80 >> (bit % 8)))
    }

    pub(super) fn set(self, command: &mut [u8], value: u128) {
        assert!(
            self.width == 128 || value >> self.width == 0,
            "{value} is too large for {}",
            self.path
        );
        for (index, (byte, mask)) in self.bits().enumerate() {
            command[byte] |= mask * (value >> index & 1) as u8;
        }
    }

    pub(super) fn get(self, answer: &[u8]) -> u32 {
        self.bits()
            .enumerate()
            .map(|(index, (byte, mask))| u32::from(answer[byte] & mask != 0) << index)
            .sum()
    }
}
