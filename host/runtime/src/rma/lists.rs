//! Lists of numbers that the host writes and a kernel reads, in pinned memory that is used again.

use std::collections::VecDeque;

use parking_lot::Mutex;
use warpwire_bootstrap::Result;

use crate::communicator::Communicator;
use crate::memory::Buffer;
use crate::stream::Stream;
use crate::stream::mark::{Mark, point};

/// Pinned memory is slow to allocate, so even a short list gets this many words.
const LEAST_WORDS: usize = 512;

/// The memory of earlier lists, each with the end of its kernel. Those end in this order.
#[derive(Default)]
pub(super) struct Lists(Mutex<VecDeque<(Buffer<u64>, Mark)>>);

impl Lists {
    /// Copies `parts` into one list, for the kernels that `enqueue` puts on `stream`.
    pub(super) fn lend(
        &self,
        (comm, stream): (&Communicator, &Stream),
        parts: [&[u64]; 2],
        enqueue: impl FnOnce(Buffer<u64>) -> Result<()>,
    ) -> Result<()> {
        let words = parts[0].len() + parts[1].len();
        let memory = self.take(comm, words)?;
        for (part, start) in parts.into_iter().zip([0, parts[0].len()]) {
            // SAFETY: this is host memory with room for both parts, which no kernel is using.
            unsafe { memory.as_ptr().add(start).copy_from(part.as_ptr(), part.len()) };
        }
        enqueue(memory.first(words))?;
        // A graph keeps its list for good.
        if !stream.is_captured()?
            && let Some(end) = point(stream)?
        {
            self.0.lock().push_back((memory, end));
        }
        Ok(())
    }

    fn take(&self, comm: &Communicator, words: usize) -> Result<Buffer<u64>> {
        let mut used = self.0.lock();
        while used.front().map_or(Ok(false), |(_, end)| end.is_reached())? {
            if let Some((memory, _)) = used.pop_front().filter(|one| one.0.len() >= words) {
                return Ok(memory);
            }
        }
        drop(used);
        comm.host_buffer(words.next_power_of_two().max(LEAST_WORDS))
    }
}
