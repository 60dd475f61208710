//! A reliably connected queue pair, and its states.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use super::address::Fabric;
use super::detour::Detours;
use super::doorbell::SendRing;
use super::refusal::{Log, Result, require};
use super::work::{Syndrome, Work};

pub(super) const MOST_READS: u32 = 16;
pub(super) const LOG_MOST_SLOTS: u32 = 15;
pub(super) const LOG_LONGEST_MESSAGE: u32 = 30;
/// Queue pair numbers and packet sequence numbers have 24 bits.
pub(super) const MASK_24: u32 = 0xff_ffff;
/// A NIC's thread can go without a core for much longer than hardware would wait.
pub(super) const LEAST_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Reset,
    Init,
    Rtr,
    Rts,
    Error,
}

/// What the change to RTR sets.
#[derive(Clone, Copy, Default)]
pub(super) struct Peer {
    pub(super) lid: u16,
    pub(super) qpn: u32,
    /// As `ibv_mtu` encodes it.
    pub(super) mtu: u32,
    pub(super) class: u8,
    /// Ethernet's. It is zero on InfiniBand.
    pub(super) priority: u8,
    pub(super) longest_message: u32,
    /// The next that is expected from it.
    pub(super) psn: u32,
    /// How many reads and adds it may have outstanding.
    pub(super) reads: u32,
}

impl Peer {
    /// The sequence number that follows a message's.
    pub(super) fn psn_after(&self, psn: u32, bytes: u32) -> u32 {
        (psn + bytes.div_ceil(128 << self.mtu).max(1)) & MASK_24
    }
}

/// What the change to RTS sets.
#[derive(Clone, Copy, Default)]
pub(super) struct Sending {
    pub(super) psn: u32,
    pub(super) reads: u32,
    pub(super) timeout: u32,
    pub(super) retries: u32,
}

impl Sending {
    /// How long hardware would send a packet again. A timeout of 0 means for ever.
    fn retrying(&self) -> Option<Duration> {
        (self.timeout > 0).then(|| Duration::from_nanos(4096 << self.timeout) * (self.retries + 1))
    }

    /// How long a peer may be silent.
    pub(super) fn patience(&self) -> Option<Duration> {
        self.retrying().map(|time| time.max(LEAST_PATIENCE))
    }
}

#[derive(Default)]
pub(super) struct Qp {
    pub(super) number: u32,
    pub(super) pd: u32,
    pub(super) send_cq: u32,
    pub(super) receive_cq: u32,
    pub(super) user_index: u32,
    /// Only DEVX gives it one.
    pub(super) ring: Option<SendRing>,
    /// It was made with `MLX5DV_QP_CREATE_OOO_DP`.
    pub(super) out_of_order: bool,
    pub(super) stage: Stage,
    /// What the peer may do, as `ibv_access_flags`.
    pub(super) access: u32,
    pub(super) peer: Peer,
    pub(super) sending: Sending,
    /// Every work request that has not completed.
    pub(super) works: VecDeque<Work>,
    /// The serial number of the first. They go on across resets, so a stale answer matches none.
    pub(super) first: u64,
    /// How many of them have been sent in full.
    pub(super) sent: usize,
    /// How many reads and adds are unanswered.
    pub(super) fetching: u32,
    /// One of them has failed, so no more are sent.
    pub(super) failing: bool,
    pub(super) is_full_member: bool,
    /// Since when it has had work in a blackout.
    pub(super) retrying_since: Option<Instant>,
    pub(super) stalled_until: Option<Instant>,
    pub(super) detours: Detours,
    /// The peer's writes that were placed ahead of their turn: each one's PSN, and the next.
    pub(super) placed: BTreeMap<u32, u32>,
    /// The serial number up to which `ibv_poll_cq` has freed the slots.
    pub(super) polled: Arc<AtomicU64>,
}

impl Qp {
    fn advance(&mut self, from: Stage, to: Stage) -> Result {
        let (number, stage) = (self.number, self.stage);
        require!(EPROTO: stage == from, "QP {number:#x} cannot go from {stage:?} to {to:?}");
        self.stage = to;
        Ok(())
    }

    pub(super) fn initialise(
        &mut self,
        port: u32,
        (partitions, index): (&[u16], u32),
        access: u32,
    ) -> Result {
        require!(port == 1, "there is no port {port}");
        require!((index as usize) < partitions.len(), "there is no partition key {index}");
        self.advance(Stage::Reset, Stage::Init)?;
        (self.access, self.is_full_member) = (access, partitions[index as usize] >= 0x8000);
        Ok(())
    }

    pub(super) fn ready_to_receive(&mut self, fabric: Fabric, peer: Peer) -> Result {
        let (mtu, active) = (peer.mtu, fabric.active_mtu());
        require!((1..=active).contains(&mtu), "the MTU's code is {mtu}, and the port's {active}");
        require!((2..=MASK_24).contains(&peer.qpn), "{:#x} is no peer's QPN", peer.qpn);
        require!(peer.psn <= MASK_24, "the PSN {:#x} has more than 24 bits", peer.psn);
        require!(peer.reads <= MOST_READS, "max_dest_rd_atomic is over {MOST_READS}");
        self.advance(Stage::Init, Stage::Rtr)?;
        self.peer = peer;
        Ok(())
    }

    pub(super) fn ready_to_send(&mut self, sending: Sending) -> Result {
        require!(sending.psn <= MASK_24, "the PSN {:#x} has more than 24 bits", sending.psn);
        require!(sending.reads <= MOST_READS, "max_rd_atomic is over {MOST_READS}");
        require!(sending.timeout < 32 && sending.retries < 8, "the timeout or retries overflow");
        self.advance(Stage::Rtr, Stage::Rts)?;
        self.sending = sending;
        Ok(())
    }

    /// Forgets the connection, and all work without a completion.
    pub(super) fn reset(&mut self) {
        let first = self.next_serial();
        self.ring.iter_mut().for_each(SendRing::reset);
        *self = Self {
            ring: self.ring.take(),
            first,
            polled: Arc::new(AtomicU64::new(first)),
            number: self.number,
            pd: self.pd,
            send_cq: self.send_cq,
            receive_cq: self.receive_cq,
            user_index: self.user_index,
            out_of_order: self.out_of_order,
            ..Self::default()
        };
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.first + self.works.len() as u64
    }

    /// Ends one work request in error. Those before it go on; its completion flushes the rest.
    pub(super) fn fail(&mut self, index: usize, syndrome: Syndrome, log: &mut Log, why: &str) {
        let work = &mut self.works[index];
        if work.outcome.is_none() {
            work.outcome = Some(syndrome);
            if !self.failing {
                let (number, id, opcode, code) = (self.number, work.id, work.opcode, syndrome.0);
                log.error(format!("QP {number:#x}, {opcode:?} {id}: syndrome {code:#04x}: {why}"));
            }
            self.failing |= work.started;
        }
    }

    /// In a blackout: fails the oldest work request once the retries have run out.
    pub(super) fn retry(&mut self, log: &mut Log) {
        let Some(index) = self.works.iter().position(|work| work.outcome.is_none()) else { return };
        let waited = self.retrying_since.get_or_insert_with(Instant::now).elapsed();
        if self.stage == Stage::Rts && self.sending.retrying().is_some_and(|time| waited > time) {
            self.fail(index, Syndrome::RETRIES_EXHAUSTED, log, "the port stayed down");
        }
    }

    /// No more answers will come.
    pub(super) fn lose(&mut self, log: &mut Log, why: &str) {
        let unanswered = self.works.iter().position(|work| work.started && work.outcome.is_none());
        if let Some(index) = unanswered.filter(|_| self.stage == Stage::Rts) {
            self.fail(index, Syndrome::RETRIES_EXHAUSTED, log, why);
        }
    }
}
