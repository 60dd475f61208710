//! The wire format, written apart from the transport's so that a change to either shows.

use warpwire_abi::Place;

pub(crate) const VALUE: u32 = 1;
pub(crate) const WRITE: u32 = 2;
pub(crate) const READ: u32 = 3;
pub(crate) const ANSWER: u32 = 4;
pub(crate) const NO_ANSWER: u32 = 5;
pub(crate) const AFTER: u32 = 6;
pub(crate) const GOODBYE: u32 = 7;
pub(crate) const ATOMIC: u32 = 8;

#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub(crate) kind: u32,
    pub(crate) at: Place,
    pub(crate) bytes: u32,
    pub(crate) value: u64,
    pub(crate) add: Option<(Place, u64)>,
}

impl Header {
    pub(crate) fn new(kind: u32, at: Place, bytes: u64) -> Self {
        Self { kind, at, bytes: bytes as u32, value: 0, add: None }
    }

    pub(crate) fn bare(kind: u32) -> Self {
        Self::new(kind, Place::default(), 0)
    }

    pub(crate) fn after(substream: u32, writes: u64) -> Self {
        Self { value: writes, ..Self::new(AFTER, Place { window: substream, offset: 0 }, 0) }
    }

    pub(crate) fn addition(word: Place, value: u64) -> Self {
        Self { add: Some((word, value)), ..Self::bare(VALUE) }
    }

    pub(crate) fn encode(self) -> Vec<u8> {
        let (word, add) = self.add.unwrap_or_default();
        let kind = self.kind | u32::from(self.add.is_some()) << 8;
        let narrow = [kind, self.bytes, self.at.window, word.window].map(u32::to_le_bytes);
        let wide = [self.at.offset, self.value, word.offset, add].map(u64::to_le_bytes);
        [narrow.as_flattened(), wide.as_flattened()].concat()
    }
}
