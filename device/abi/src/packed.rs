//! The 32-byte slot of the rings between a GPU and a CPU.
//!
//! A slot is four words. The top bit of each is the parity of the ring's lap, so the reader knows a
//! slot is whole when all four agree: the writer's stores need no order, and nobody clears a slot.
//! A ring is stored as two planes, all first halves and then all second halves. Neighbouring lanes
//! then write neighbouring bytes, which the GPU joins into full PCIe packets.

const TAG: u64 = 1 << 63;

/// The 252 bits that a slot carries.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub [u64; 4]);

/// Some consecutive bits of a [`Slot`].
#[derive(Clone, Copy)]
pub(crate) struct Field {
    start: u32,
    width: u32,
}

impl Field {
    pub(crate) const fn first(width: u32) -> Self {
        Self { start: 0, width }
    }

    pub(crate) const fn then(self, width: u32) -> Self {
        let start = self.start + self.width;
        assert!(start % 63 + width <= 126 && start + width <= 252);
        Self { start, width }
    }

    pub(crate) const fn width(self) -> u32 {
        self.width
    }

    #[inline(always)]
    const fn mask(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }
}

const LOW: Field = Field::first(64);
const HIGH: Field = LOW.then(64);

impl Slot {
    /// The bytes of a message that one slot carries inline.
    pub const PAYLOAD_BYTES: usize = 16;

    /// A slot of inline payload, given as little-endian words.
    #[inline(always)]
    pub fn carrying([low, high]: [u64; 2]) -> Self {
        Self::default().with(LOW, low).with(HIGH, high)
    }

    /// The reverse of [`carrying`](Self::carrying).
    #[inline(always)]
    pub fn payload(&self) -> [u64; 2] {
        [self.get(LOW), self.get(HIGH)]
    }

    /// Adds the low bits of `value` in a field that is still zero.
    #[inline(always)]
    pub(crate) fn with(mut self, field: Field, value: u64) -> Self {
        let (word, shift, value) =
            ((field.start / 63) as usize, field.start % 63, value & field.mask());
        self.0[word] |= (value << shift) & !TAG;
        if shift + field.width > 63 {
            self.0[word + 1] |= value >> (63 - shift);
        }
        self
    }

    #[inline(always)]
    pub(crate) fn get(&self, field: Field) -> u64 {
        let (word, shift) = ((field.start / 63) as usize, field.start % 63);
        let high = if shift + field.width > 63 { self.0[word + 1] << (63 - shift) } else { 0 };
        (self.0[word] >> shift | high) & field.mask()
    }

    /// The words to store at position `index` of a ring of `slots`, a power of two.
    #[inline(always)]
    pub fn tagged(self, index: u32, slots: u32) -> [u64; 4] {
        let (tag, [a, b, c, d]) = (tag(index, slots), self.0);
        [a | tag, b | tag, c | tag, d | tag]
    }

    /// The slot, if `words` are all of the lap that `index` is in.
    #[inline(always)]
    pub fn untagged([a, b, c, d]: [u64; 4], index: u32, slots: u32) -> Option<Self> {
        let tag = tag(index, slots);
        let [a, b, c, d] = [a ^ tag, b ^ tag, c ^ tag, d ^ tag];
        ((a | b | c | d) & TAG == 0).then_some(Self([a, b, c, d]))
    }

    /// The byte offsets of the two halves of position `index`.
    #[inline(always)]
    pub fn halves(index: u32, slots: u32) -> [usize; 2] {
        let first = (index & (slots - 1)) as usize * 16;
        [first, first + slots as usize * 16]
    }
}

/// Set in the first lap, so that zeroed memory is an empty ring.
#[inline(always)]
fn tag(index: u32, slots: u32) -> u64 {
    if index & slots == 0 { TAG } else { 0 }
}
