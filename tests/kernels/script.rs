//! A kernel that makes the calls that its host lists. A GPU takes long to compile each kernel that
//! uses the network, so many tests share this one.

use warpwire_device::prelude::*;
use warpwire_device::{Gin, Pod, Sharing, Signal, SignalAdd, SignalCell, Zeroable, fence, now_ns};

use crate::support::pattern;

/// What an [`Instruction`] does. Offsets are of the window, unless they are said to be of `seen`.
pub mod op {
    /// Stores [`byte`](super::byte)s salted with `value` at `to`.
    pub const FILL: usize = 0;
    /// Copies from `from` to `to` of `seen`.
    pub const OBSERVE: usize = 1;
    /// Lets `value` nanoseconds pass.
    pub const DAWDLE: usize = 2;
    /// `Gin::put`.
    pub const PUT: usize = 3;
    /// Stores to `peer` if it is mapped, and puts otherwise.
    pub const STORE_OR_PUT: usize = 4;
    /// `Gin::put_value`, of `from` as a `u64`.
    pub const PUT_VALUE: usize = 5;
    /// `Gin::get`.
    pub const GET: usize = 6;
    /// `Gin::get`, to `to` of `seen`.
    pub const GET_TO_BUFFER: usize = 7;
    /// The same, through an odd address in shared memory.
    pub const GET_TO_SHARED: usize = 8;
    /// `Gin::signal`.
    pub const SIGNAL: usize = 9;
    /// `Gin::flush`.
    pub const FLUSH: usize = 10;
    /// `Gin::flush_async`.
    pub const TAKE_TICKET: usize = 11;
    /// `Gin::is_flushed`, until it is.
    pub const POLL_TICKET: usize = 12;
    /// `Gin::wait_flushed`.
    pub const AWAIT_TICKET: usize = 13;
    /// `Gin::wait`.
    pub const WAIT: usize = 14;
    /// The same, by one thread.
    pub const WAIT_ALONE: usize = 15;
    /// Notes the signal and its shadow.
    pub const READ: usize = 16;
    /// `Gin::reset`.
    pub const RESET: usize = 17;
    /// `Gin::expect`.
    pub const EXPECT: usize = 18;
    /// `Gin::wait_shadow`.
    pub const WAIT_SHADOW: usize = 19;
    /// `Gin::follow`, and notes the ends of its range.
    pub const FOLLOW: usize = 20;
    /// Arrives at barrier 0 of the team `peer`, with the `len` contexts from `from`.
    pub const ARRIVE: usize = 21;
    /// `Arrival::wait`.
    pub const DEPART: usize = 22;
    /// Both.
    pub const BARRIER: usize = 23;
    /// Hybrid barrier 0.
    pub const HYBRID_BARRIER: usize = 24;
}

/// The bits of [`Instruction::flags`].
pub mod flag {
    /// A put adds to the signal.
    pub const ADDS: usize = 1;
    /// `SignalAdd::weak`.
    pub const WEAK: usize = 2;
    /// The signal is one of `cells`.
    pub const IN_WINDOW: usize = 4;
    /// `Gin::deferred`.
    pub const DEFERRED: usize = 8;
    /// `Gin::released`.
    pub const RELEASED: usize = 16;
    /// The leader makes the fence that [`RELEASED`] promises, first.
    pub const FENCED: usize = 32;
    /// `Sharing::Block`.
    pub const BLOCK_SHARED: usize = 64;
    /// `Sharing::Thread`.
    pub const UNSHARED: usize = 128;
}

/// One call, by one block.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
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

// SAFETY: integers of one size.
unsafe impl Zeroable for Instruction {}
// SAFETY: as above.
unsafe impl Pod for Instruction {}

/// Byte `index` of what [`op::FILL`] stores. It is never zero.
#[inline(always)]
pub fn byte(salt: u64, index: usize) -> u8 {
    (pattern(0, salt as usize, index) >> 24) as u8
}

impl Instruction {
    #[inline(always)]
    fn has(self, flag: usize) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    fn gin(self, comm: DevComm) -> Result<Gin> {
        let mut gin = comm.gin(self.context)?;
        if self.has(flag::DEFERRED) {
            gin = gin.deferred();
        }
        if self.has(flag::RELEASED) {
            gin = gin.released();
        }
        if self.has(flag::BLOCK_SHARED) {
            gin = gin.shared_by(Sharing::Block);
        }
        if self.has(flag::UNSHARED) {
            gin = gin.shared_by(Sharing::Thread);
        }
        Ok(gin)
    }

    #[inline(always)]
    fn add(self, signal: Signal) -> SignalAdd {
        if self.has(flag::WEAK) { signal.add(self.value).weak() } else { signal.add(self.value) }
    }

    #[inline(always)]
    fn move_bytes(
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
            op::PUT | op::STORE_OR_PUT => {
                let (to, from) = (memory.slice(to), memory.slice(from));
                match to.on(peer).filter(|_| self.op == op::STORE_OR_PUT) {
                    Some(mapped) => mapped.copy_from(block, from.local()),
                    None if self.has(flag::ADDS) => {
                        gin.put(block, peer, to, from, self.add(signal))?
                    }
                    None => gin.put(block, peer, to, from, ())?,
                }
            }
            op::PUT_VALUE => {
                let to = memory.slice(to).cast().ok_or_else(|| fault!("a value is unaligned"))?;
                if self.has(flag::ADDS) {
                    gin.put_value(block, peer, to, self.from as u64, self.add(signal))?;
                } else {
                    gin.put_value(block, peer, to, self.from as u64, ())?;
                }
            }
            op::GET => gin.get(block, peer, memory.slice(to), memory.slice(from))?,
            _ => {
                let (seen, shared) = (seen.slice(to), self.op == op::GET_TO_SHARED);
                let target =
                    if shared { block.shared_memory().take(1 + self.len).slice(1..) } else { seen };
                gin.get(block, peer, target, memory.slice(from))?;
                if shared {
                    gin.flush(block)?;
                    seen.copy_from(block, target);
                }
            }
        }
        Ok(())
    }
}

/// Each block carries out its own `instructions` in order. `notes` has an entry for each of them.
#[kernel(max_threads = 128)]
pub fn play(
    block: Block,
    comm: DevComm,
    instructions: Span<Instruction>,
    memory: View<u8>,
    cells: View<SignalCell>,
    seen: Span<u8>,
    notes: Span<[u64; 2]>,
) -> Result<()> {
    let (mut ticket, mut arrival) = (None, None);
    for index in 0..instructions.len() {
        let one = instructions.load(index);
        if one.block != block.index() {
            continue;
        }
        let gin = one.gin(comm)?;
        let signal = if one.has(flag::IN_WINDOW) {
            cells.signal(one.signal)
        } else {
            comm.signal(one.signal)?
        };
        if one.has(flag::FENCED) && block.is_leader() {
            fence(Ordering::Release, Scope::System);
        }
        match one.op {
            op::DAWDLE => {
                let until = now_ns() + one.value;
                if block.is_leader() {
                    comm.wait_until("dawdling", || (now_ns() >= until).then_some(()))?;
                }
                block.sync();
            }
            op::SIGNAL => gin.signal(block, comm.world().peer(one.peer)?, one.add(signal))?,
            op::FLUSH => gin.flush(block)?,
            op::TAKE_TICKET => ticket = Some(gin.flush_async(block)),
            op::POLL_TICKET => {
                let ticket = ticket.ok_or_else(|| fault!("there is no ticket"))?;
                let until = now_ns() + 30_000_000_000;
                while !gin.is_flushed(block, ticket)? {
                    if block.any(now_ns() > until) {
                        return Err(fault!("the ticket's flush never ended"));
                    }
                }
            }
            op::AWAIT_TICKET => {
                gin.wait_flushed(block, ticket.ok_or_else(|| fault!("there is no ticket"))?)?
            }
            op::WAIT => gin.wait(block, signal, one.value)?,
            op::WAIT_SHADOW => gin.wait_shadow(block, signal)?,
            op::WAIT_ALONE | op::READ | op::RESET | op::EXPECT => {
                if block.is_leader() {
                    match one.op {
                        op::WAIT_ALONE => gin.wait(block.thread(), signal, one.value)?,
                        op::READ => notes.store(index, [gin.read(signal), gin.shadow(signal)]),
                        op::RESET => gin.reset(signal),
                        _ => gin.expect(signal, one.value),
                    }
                }
                block.sync();
            }
            op::FOLLOW => {
                let passed = gin.follow(block, signal, one.value)?;
                // The leader is the one that polls, so another thread has to be told.
                if block.thread_rank() + 1 == block.size() {
                    notes.store(index, [passed.start, passed.end]);
                }
            }
            op::ARRIVE | op::BARRIER => {
                let team = match one.peer {
                    crate::teams::WORLD => comm.world(),
                    crate::teams::DIRECT => comm.direct(),
                    _ => comm.rail(),
                };
                let barrier = comm.barrier(block, team, 0)?.contexts(one.from..one.from + one.len);
                if one.op == op::BARRIER {
                    barrier.sync()?;
                } else {
                    arrival = Some(barrier.arrive());
                }
            }
            op::DEPART => arrival.take().ok_or_else(|| fault!("it has not arrived"))?.wait()?,
            op::HYBRID_BARRIER => comm.hybrid_barrier(block, 0)?.sync()?,
            _ => one.move_bytes(block, comm, signal, memory, seen)?,
        }
    }
    Ok(())
}
