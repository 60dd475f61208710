//! Calls that a host lists for a kernel to make. The soak's kernel and that of the tests share them.

use warpwire_device::prelude::*;
use warpwire_device::{CounterTick, Gin, Pod, Sharing, Signal, SignalAdd, Zeroable};

/// What an [`Instruction`] does. Offsets are of the window, unless they are said to be of `seen`.
pub mod op {
    /// Stores [`byte`](super::byte)s salted with `value` at `to`.
    pub const FILL: usize = 0;
    /// Copies from `from` to `to` of `seen`.
    pub const OBSERVE: usize = 1;
    /// `Gin::put`.
    pub const PUT: usize = 2;
    /// `Gin::put_value`, of `from` as a `u64`.
    pub const PUT_VALUE: usize = 3;
    /// `Gin::get`.
    pub const GET: usize = 4;
    /// `Gin::get`, to `to` of `seen`.
    pub const GET_TO_BUFFER: usize = 5;
    /// `Gin::signal`.
    pub const SIGNAL: usize = 6;
    /// `Gin::flush`.
    pub const FLUSH: usize = 7;
    /// `Gin::wait`.
    pub const WAIT: usize = 8;
    /// Waits for `value` ticks of the block's counter, and records the counter's value.
    pub const COUNT: usize = 9;
    /// Records the signal's value.
    pub const READ: usize = 10;
    /// A barrier of the team `peer`, where 0 is the world, with the `len` contexts from `from`.
    pub const BARRIER: usize = 11;
}

/// The bits of [`Instruction::flags`].
pub mod flag {
    /// A put adds to the signal.
    pub const ADDS: usize = 1;
    /// `SignalAdd::weak`.
    pub const WEAK: usize = 2;
    /// The signal is one in a window.
    pub const IN_WINDOW: usize = 4;
    /// `Gin::deferred`.
    pub const DEFERRED: usize = 8;
    /// `Gin::released`.
    pub const RELEASED: usize = 16;
    /// The group's leader first makes the release fence that [`RELEASED`] skips.
    pub const FENCED: usize = 32;
    /// `Sharing::Block`.
    pub const BLOCK_SHARED: usize = 64;
    /// `Sharing::Thread`.
    pub const UNSHARED: usize = 128;
    /// A put ticks the counter whose number is the block's.
    pub const TICKS: usize = 256;
    /// Each warp puts a share, with the whole add and tick. Only the soak's kernel heeds it.
    pub const BY_WARPS: usize = 512;
    /// Each thread puts or gets a share, as each warp does with [`BY_WARPS`].
    pub const BY_THREADS: usize = 1024;
}

/// One call, by one block.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[allow(missing_docs, reason = "each op says what it uses")]
pub struct Instruction {
    pub block: usize,
    pub op: usize,
    pub flags: usize,
    pub context: usize,
    pub peer: usize,
    pub to: usize,
    pub from: usize,
    pub len: usize,
    pub signal: usize,
    pub value: u64,
}

/// Byte `index` of what [`op::FILL`] stores. It is never zero.
#[inline(always)]
pub fn byte(salt: u64, index: usize) -> u8 {
    let key = (salt << 32 ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (((key ^ key >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as u8).max(1)
}

impl Instruction {
    #[inline(always)]
    pub(super) fn has(self, flag: usize) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub(super) fn gin(self, comm: DevComm) -> Result<Gin> {
        let mut gin = comm.gin(self.context)?;
        if self.has(flag::DEFERRED) {
            gin = gin.deferred();
        }
        // SAFETY: the models that write scripts set `RELEASED` only where no store needs a further release fence,
        // and the sharing flags only where no other block, or no other thread, uses the context.
        unsafe {
            if self.has(flag::RELEASED) {
                gin = gin.released();
            }
            if self.has(flag::BLOCK_SHARED) {
                gin = gin.shared_by(Sharing::Block);
            }
            if self.has(flag::UNSHARED) {
                gin = gin.shared_by(Sharing::Thread);
            }
        }
        Ok(gin)
    }

    #[inline(always)]
    pub(super) fn add(self, signal: Signal) -> SignalAdd {
        if self.has(flag::WEAK) { signal.add(self.value).weak() } else { signal.add(self.value) }
    }

    /// The signal's add and the counter's tick that accompany a put, as the flags say.
    #[inline(always)]
    pub(super) fn then(
        self,
        comm: DevComm,
        signal: Signal,
    ) -> Result<(Option<SignalAdd>, Option<CounterTick>)> {
        let tick =
            if self.has(flag::TICKS) { Some(comm.counter(self.block)?.tick()) } else { None };
        Ok((self.has(flag::ADDS).then_some(self.add(signal)), tick))
    }

    /// Its target and its source, if both are in `memory`.
    #[inline(always)]
    pub(super) fn ends(self, memory: View<u8>) -> (View<u8>, View<u8>) {
        (memory.slice(self.to..self.to + self.len), memory.slice(self.from..self.from + self.len))
    }

    /// Carries out the ops up to [`op::GET_TO_BUFFER`].
    #[inline(always)]
    pub(super) fn move_bytes(
        self,
        block: Block,
        comm: DevComm,
        signal: Signal,
        memory: View<u8>,
        seen: Span<u8>,
    ) -> Result<()> {
        let (gin, peer) = (self.gin(comm)?, comm.world().peer(self.peer)?);
        let (to, from) = (self.to..self.to + self.len, self.from..self.from.wrapping_add(self.len));
        match self.op {
            op::FILL => {
                for i in block.each(self.len) {
                    memory.local().store(self.to + i, byte(self.value, i));
                }
                block.sync();
            }
            op::OBSERVE => seen.slice(to).copy_from(block, memory.local().slice(from)),
            op::PUT => {
                let (to, from) = self.ends(memory);
                gin.put(block, peer, to, from, self.then(comm, signal)?)?;
            }
            op::PUT_VALUE => {
                let to = memory.slice(to).cast().ok_or_else(|| fault!("a value is unaligned"))?;
                gin.put_value(block, peer, to, self.from as u64, self.then(comm, signal)?)?;
            }
            op::GET => gin.get(block, peer, memory.slice(to), memory.slice(from))?,
            _ => gin.get(block, peer, seen.slice(to), memory.slice(from))?,
        }
        Ok(())
    }
}
