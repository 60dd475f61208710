//! The receive ring: the copies and additions that the proxy asks the GPU to make.
//!
//! Where the CPU cannot touch windows, the proxy leaves what arrives in pinned staging and lists it as a
//! [`Delivery`] in the rank's *receive ring*. GPU threads claim those under a lock, and finish them in order.
//!
//! Each read of host memory costs a GPU over a microsecond. So a short payload is also *inlined*: the slots behind
//! its delivery repeat it, and a warp that reads them all at once needs no second trip to the staging.

use crate::packed::{Field, Slot};

const TO: Field = Field::first(50);
const BYTES: Field = TO.then(21);
const IMMEDIATE: Field = BYTES.then(1);
const FROM: Field = IMMEDIATE.then(64);
const ADD_AT: Field = FROM.then(50);
const ADD: Field = ADD_AT.then(64);
const INLINED: Field = ADD.then(1);

/// A copy and then an addition, either of which can be absent. The proxy has checked the addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delivery {
    /// Where the bytes go.
    pub to: u64,
    /// Where they are, or, if `immediate`, the bytes themselves.
    pub from: u64,
    /// How many: up to [`Self::MAX_BYTES`], or 16 if `immediate`.
    pub bytes: u32,
    /// Whether `from` is the data. Bytes past the eighth are in `add`, and there is then no addition.
    pub immediate: bool,
    /// Whether the next [`followers`](Self::followers) slots repeat the copy, as immediate deliveries.
    pub inlined: bool,
    /// The word to add to after this and all earlier deliveries, or zero.
    pub add_at: u64,
    /// What to add.
    pub add: u64,
}

impl Delivery {
    /// The longest copy.
    pub const MAX_BYTES: u32 = 1 << 20;

    /// In `add_at`, which is aligned: the word gets an [`AtomicUpdate`](crate::AtomicUpdate), and `add` is the address of
    /// that in staging.
    pub const ATOMIC: u64 = 1;

    /// The number of slots behind this one that belong to it.
    #[inline(always)]
    pub fn followers(&self) -> u32 {
        if self.inlined { self.bytes.div_ceil(Slot::PAYLOAD_BYTES as u32) } else { 0 }
    }

    /// Encodes it as a slot of the ring.
    pub fn encode(&self) -> Slot {
        Slot::default()
            .with(TO, self.to)
            .with(BYTES, self.bytes.into())
            .with(IMMEDIATE, self.immediate.into())
            .with(FROM, self.from)
            .with(ADD_AT, self.add_at)
            .with(ADD, self.add)
            .with(INLINED, self.inlined.into())
    }

    /// Decodes a slot of the ring.
    #[inline(always)]
    pub fn decode(slot: &Slot) -> Self {
        Self {
            to: slot.get(TO),
            from: slot.get(FROM),
            bytes: slot.get(BYTES) as u32,
            immediate: slot.get(IMMEDIATE) != 0,
            inlined: slot.get(INLINED) != 0,
            add_at: slot.get(ADD_AT),
            add: slot.get(ADD),
        }
    }
}

/// The receive ring's part in host memory.
pub struct ReceiveRingLayout;

impl ReceiveRingLayout {
    /// Slots in the ring.
    pub const SLOTS: u32 = 4096;
    /// The offset of a `u32` that the GPU writes: the first delivery that it has not carried out.
    pub const APPLIED: usize = 0;
    /// The offset of the slots.
    pub const FIRST_SLOT: usize = 256;
    /// Its size.
    pub const BYTES: usize = Self::FIRST_SLOT + 32 * Self::SLOTS as usize;
}

/// The receive ring's part in GPU memory.
#[repr(C)]
pub struct ReceiveRingState {
    /// Twice the position of the first unclaimed delivery, plus one while a group holds the lock.
    pub lock: u64,
    /// The position of the first delivery that is not finished.
    pub finished: u64,
    /// When a group first left the next delivery to a larger group, or zero. It belongs to the lock's holder.
    pub passed_over_ns: u64,
    /// The copies that the lock's holder has claimed, so that its whole group can read them.
    pub batch: [Slot; Self::BATCH],
}

impl ReceiveRingState {
    /// The most slots that a group reads at once: one for each lane of a warp.
    pub const BATCH: usize = 32;
}
