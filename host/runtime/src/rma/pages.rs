//! Puts and gets of a list of pages, in one launch.

use bytemuck::Pod;
use warpwire_bootstrap::{Result, ensure, error};
use warpwire_kernels::rma::{self as kernels, PAGE_THREADS, PAGES_AT_ONCE, how, op};

use super::{LocalMemory, Rma};
use crate::caller::Caller;
use crate::memory::{Buffer, bytes_of};
use crate::queue::Grid;
use crate::settings::DeviceKind;
use crate::stream::Stream;
use crate::window::Window;

/// A page this small would leave most of a warp idle.
const THREAD_BYTES: usize = 64;
/// The emulator runs a warp's lanes one after another, so from this size on each does better with pages of its own.
const EMULATED_THREAD_BYTES: usize = 256 << 10;

/// Says which pages [`Rma::put_pages`] or [`Rma::get_pages`] moves: for each `i`, page `from[i]` of the source goes to
/// page `to[i]` of the target. It has the role of NIXL's descriptor lists; NCCL has no equivalent.
///
/// Page `n` of a window or buffer is its elements from `n * len` up to `(n + 1) * len`.
#[derive(Clone, Copy, Debug)]
pub struct Pages<'a> {
    len: usize,
    lists: PageLists<'a>,
}

/// The target's pages, and the source's.
#[derive(Clone, Copy, Debug)]
enum PageLists<'a> {
    Host([&'a [u64]; 2]),
    Device([&'a Buffer<u64>; 2]),
}

impl<'a> Pages<'a> {
    /// Lists pages of `len` elements. The call checks the lists and copies them, so a graph always moves these pages.
    pub fn new(len: usize, to: &'a [u64], from: &'a [u64]) -> Self {
        Self { len, lists: PageLists::Host([to, from]) }
    }

    /// Lists pages of `len` elements in device memory, which is read whenever the call runs.
    ///
    /// A page that is out of range is then a fault, which poisons the [`Rma`]. A page that `to` lists twice gets a mix
    /// of its sources.
    pub fn on_device(len: usize, to: &'a Buffer<u64>, from: &'a Buffer<u64>) -> Self {
        Self { len, lists: PageLists::Device([to, from]) }
    }

    /// Returns the number of pages, after checking them against the elements of the target and of the source.
    fn check(&self, room: [usize; 2]) -> Result<usize> {
        let [to, from] = match self.lists {
            PageLists::Host(lists) => lists.map(<[u64]>::len),
            PageLists::Device(lists) => lists.map(Buffer::len),
        };
        ensure!(to == from, "{from} pages of the source are listed, and {to} of the target");
        ensure!(self.len > 0, "a page has at least one element");
        let PageLists::Host(lists) = self.lists else { return Ok(to) };
        for ((list, room), side) in lists.into_iter().zip(room).zip(["target", "source"]) {
            let pages = (room / self.len) as u64;
            if let Some(page) = list.iter().find(|&&page| page >= pages) {
                let page = page.cast_signed();
                return Err(error!(Invalid, "page {page} is out of range: the {side} has {pages}"));
            }
        }
        let mut listed = vec![0_u64; (room[0] / self.len).div_ceil(64)];
        for &page in lists[0] {
            let (word, bit) = (&mut listed[page as usize / 64], 1 << (page % 64));
            ensure!(*word & bit == 0, "page {page} of the target is listed twice");
            *word |= bit;
        }
        Ok(to)
    }
}

impl Rma {
    /// Enqueues a [`put`](Self::put) of some `pages` of `from` into pages of `to` on `peer`, and then `signal`, if
    /// there is one. The two sides can differ in length.
    ///
    /// # Errors
    /// Fails as [`put_signal`](Self::put_signal) does. It also returns `Invalid` if the lists differ in length, if a
    /// page has no elements, and for [`Pages::new`], if a page is out of range or the target's is listed twice.
    #[track_caller]
    pub fn put_pages<T: Pod>(
        &self,
        stream: &Stream,
        peer: usize,
        to: &Window<T>,
        from: &impl LocalMemory<T>,
        pages: Pages<'_>,
        signal: Option<usize>,
    ) -> Result<()> {
        let _caller = Caller::note();
        signal.map_or(Ok(()), |signal| self.check_signal(signal))?;
        self.transfer_pages(stream, (peer, to), from, pages, 0, signal)
    }

    /// Enqueues a [`get`](Self::get) of some `pages` of `from`, on `peer`, into pages of `to`.
    ///
    /// # Errors
    /// Fails as [`put_pages`](Self::put_pages) does.
    #[track_caller]
    pub fn get_pages<T: Pod>(
        &self,
        stream: &Stream,
        peer: usize,
        to: &impl LocalMemory<T>,
        from: &Window<T>,
        pages: Pages<'_>,
    ) -> Result<()> {
        let _caller = Caller::note();
        self.transfer_pages(stream, (peer, from), to, pages, how::GET, None)
    }

    fn transfer_pages<T: Pod>(
        &self,
        stream: &Stream,
        (peer, remote): (usize, &Window<T>),
        local: &impl LocalMemory<T>,
        pages: Pages<'_>,
        mut how: u32,
        signal: Option<usize>,
    ) -> Result<()> {
        self.check_peer(peer)?;
        let (comm, (buffer, window), gets) = (&self.devcomm.comm, local.parts(), how == how::GET);
        let (theirs, ours) = (remote.len_on(peer).unwrap_or(0), buffer.len());
        let count = pages.check(if gets { [ours, theirs] } else { [theirs, ours] })?;
        let page_bytes = bytes_of::<T>(pages.len)?;
        let bytes = bytes_of::<T>(count.saturating_mul(pages.len))?;

        let emulated = comm.device() == DeviceKind::Cpu && bytes >= EMULATED_THREAD_BYTES;
        how |= if emulated || page_bytes <= THREAD_BYTES { how::BY_THREADS } else { 0 };
        how |= window.map_or(0, |_| how::IN_WINDOW);
        let (remote, buffer) = (remote.cast::<u8>()?, buffer.cast::<u8>()?);
        let window = window.map(Window::cast::<u8>).transpose()?;
        let window = window.as_ref().unwrap_or(&remote);
        let Grid { blocks, threads, .. } = self.grid(peer, bytes);
        let grid = Grid::new(blocks, threads.min(PAGE_THREADS)).shared_bytes(16 * PAGES_AT_ONCE);
        let grid = grid.for_call(if gets { "get_pages" } else { "put_pages" });
        let launch = |[to, from]: [&Buffer<u64>; 2]| {
            let (there, here) = if gets { (from, to) } else { (to, from) };
            let call = kernels::transfer_pages(
                how, peer, page_bytes, there, here, &remote, window, &buffer,
            );
            self.devcomm.launch(stream, grid, call)?;
            signal.map_or(Ok(()), |signal| self.meet(stream, op::SIGNAL, [peer, 1, signal], 0))
        };
        self.sequence.run(stream, || match pages.lists {
            PageLists::Device(lists) => launch(lists),
            PageLists::Host(lists) => self.lists.lend((comm, stream), lists, |both| {
                launch([&both.slice(..count)?, &both.slice(count..)?])
            }),
        })
    }
}
