//! Windows of memory that the caller owns.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};
use warpwire::{Buffer, ErrorKind, Location, Result, Rma, Window, WindowSet};

use super::segments::{PAGE, check_crossing};
use crate::common::{Rank, Setup, assert_error, assert_same, gpu_job, layer_job, random_bytes};

/// Pages in one range, each an allocation of its own, as an expanding allocator makes them. On a
/// GPU, all but the first two are host memory.
pub(super) struct Arena {
    start: u64,
    pages: usize,
    gpu: Option<Arc<CudaContext>>,
    files: Vec<i32>,
}

impl Arena {
    pub(super) fn new(rank: &Rank, pages: usize) -> Self {
        let gpu = rank.gpu().map(|gpu| CudaContext::new(gpu.ordinal).unwrap());
        let mut arena = Self { start: 0, pages, gpu, files: Vec::new() };
        match &arena.gpu {
            Some(gpu) => arena.start = Self::on_gpu(gpu.ordinal(), pages),
            None => arena.map_files(),
        }
        arena
    }

    fn on_gpu(ordinal: usize, pages: usize) -> u64 {
        let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        let location = sys::CUmemLocation { type_, id: ordinal as i32 };
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let (access, mut start, mut handle) = (sys::CUmemAccessDesc { location, flags }, 0, 0);
        // SAFETY: the context is current, and the pages go into the range just reserved.
        unsafe {
            let mut properties = sys::CUmemAllocationProp {
                type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                requestedHandleTypes:
                    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                location,
                ..std::mem::zeroed()
            };
            sys::cuMemAddressReserve(&raw mut start, pages * PAGE, 0, 0, 0).result().unwrap();
            for page in 0..pages {
                if page == 2 {
                    let type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA;
                    properties.location = sys::CUmemLocation { type_, id: 0 };
                }
                sys::cuMemCreate(&raw mut handle, PAGE, &properties, 0).result().unwrap();
                sys::cuMemMap(start + (page * PAGE) as u64, PAGE, 0, handle, 0).result().unwrap();
                sys::cuMemRelease(handle).result().unwrap();
            }
            sys::cuMemSetAccess(start, pages * PAGE, &access, 1).result().unwrap();
        }
        start
    }

    /// Each page is the second of its file.
    fn map_files(&mut self) {
        use libc::*;
        // SAFETY: the files are new, and their pages go into the range just reserved.
        unsafe {
            let start = mmap(null_mut(), self.pages * PAGE, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            assert_ne!(start, MAP_FAILED);
            for page in 0..self.pages {
                let file = memfd_create(c"arena".as_ptr(), MFD_CLOEXEC);
                assert_eq!(ftruncate(file, 2 * PAGE as i64), 0);
                let (at, access) = (start.byte_add(page * PAGE), PROT_READ | PROT_WRITE);
                assert_eq!(mmap(at, PAGE, access, MAP_SHARED | MAP_FIXED, file, PAGE as i64), at);
                self.files.push(file);
            }
            self.start = start as u64;
        }
    }

    fn pages(&self, rank: &Rank) -> Result<Vec<Buffer<u8>>> {
        let starts = (0..self.pages).map(|page| (self.start as *mut u8).wrapping_add(page * PAGE));
        // SAFETY: each test is done with the buffers before it drops the arena.
        starts.map(|start| unsafe { Buffer::from_raw_parts(rank, start, PAGE) }).collect()
    }

    pub(super) fn register(&self, rank: &Rank, offset: usize, len: usize) -> Result<Window<u8>> {
        let start = (self.start as *mut u8).wrapping_add(offset);
        // SAFETY: no reference ever covers the arena.
        unsafe { Window::builder("borrowed").register(rank, start, len) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        let bytes = self.pages * PAGE;
        // SAFETY: the range and the files are the arena's.
        unsafe {
            if self.gpu.is_some() {
                sys::cuMemUnmap(self.start, bytes).result().unwrap();
                sys::cuMemAddressFree(self.start, bytes).result().unwrap();
            } else {
                libc::munmap(self.start as *mut _, bytes);
                self.files.iter().for_each(|&file| assert_eq!(libc::close(file), 0));
            }
        }
    }
}

#[test]
fn a_slice_of_the_callers_memory_is_a_window() {
    const LEN: usize = PAGE + 300_001;
    layer_job(2, |rank| {
        let (arena, rma, stream) = (Arena::new(rank, 3), Rma::new(rank)?, &rank.stream);
        let (theirs, mut expected) = (arena.pages(rank)?, random_bytes(rank.rank(), 3 * PAGE));
        let mut pages = theirs.iter().zip(expected.chunks(PAGE));
        pages.try_for_each(|(page, bytes)| stream.write(page, bytes))?;
        // It starts at another place on each rank, and spans all three allocations.
        let offset = PAGE - 150_016 - 768 * rank.rank();
        let (window, own) = (arena.register(rank, offset, LEN)?, rank.window("own", LEN)?);
        assert_same(&rank.read(&window.local())?, &expected[offset..][..LEN], "the contents");
        assert_eq!(rank.window_memory().device, {
            let alone = own.local().len().next_multiple_of(4096);
            if rank.gpu().is_some() { alone.next_multiple_of(PAGE) } else { alone }
        });
        let last = window.segments().pop().unwrap();
        let in_host = rank.gpu().map(|_| (2 * PAGE - offset..LEN, Location::Host));
        assert_eq!((last.bytes, last.location), in_host.unwrap_or((0..LEN, Location::Device)));
        check_crossing(rank, &rma, [&window, &own], 150_000)?;
        check_crossing(rank, &rma, [&own, &window], PAGE + 150_000)?;

        assert_error(window.suspend(), ErrorKind::Invalid, &["is the caller's memory"]);
        WindowSet::new().keep_all(rank).suspend()?;
        assert!(own.is_suspended() && !window.is_suspended());

        // Nothing but the close waits for this put.
        let sent = rank.buffer_from(&random_bytes(7 + rank.rank(), LEN))?;
        rma.put(stream, rank.next(), &window, &sent)?;
        window.close()?;
        expected[offset..][..LEN].copy_from_slice(&random_bytes(7 + rank.previous(), LEN));
        let pages: Vec<_> = theirs.iter().map(|page| rank.read(page)).collect::<Result<_>>()?;
        assert_same(&pages.concat(), &expected, "the caller's own addresses");
        Ok(())
    });
}

#[test]
fn plain_gpu_memory_is_a_window() {
    const LEN: usize = 300_001;
    gpu_job(2, |rank| {
        let (rma, stream, offset) = (Rma::new(rank)?, &rank.stream, 256 * rank.next());
        let memory = rank.buffer_from(&random_bytes(rank.rank(), 256 + LEN))?;
        let (part, got) = (memory.slice(offset..offset + LEN)?, rank.buffer(LEN)?);
        // SAFETY: no reference covers the buffer, and it outlives the window.
        let window = unsafe { Window::builder("plain").register(rank, part.as_ptr(), LEN) }?;
        rma.get(stream, rank.next(), &got, &window)?;
        let theirs = random_bytes(rank.next(), 256 + LEN);
        assert_same(&rank.read(&got)?, &theirs[256 * rank.rank()..][..LEN], "a get");
        rank.barrier()?;
        rma.put(stream, rank.next(), &window, &rank.buffer_from(&random_bytes(7, LEN))?)?;
        window.close()?;
        assert_same(&rank.read(&part)?, &random_bytes(7, LEN), "a put");
        Ok(())
    });
}

#[test]
fn puts_land_in_live_memory_after_the_caller_has_unmapped_it() {
    layer_job(2, |rank| {
        let (arena, rma, stream) = (Arena::new(rank, 1), Rma::new(rank)?, &rank.stream);
        let (window, data) = (arena.register(rank, 256, 5000)?, random_bytes(0, 5000));
        let (sent, back) = (rank.buffer_from(&data)?, rank.buffer(5000)?);
        drop(arena);
        let window = (rank.rank() == 0).then_some(window);
        rank.barrier()?;
        window.iter().try_for_each(|window| rma.put(stream, 1, window, &sent))?;
        rma.barrier(stream)?;
        rma.barrier(stream)?;
        if let Some(window) = window {
            rma.get(stream, 1, &back, &window)?;
            assert_same(&rank.read(&back)?, &data, ());
        }
        stream.synchronize()?;
        rank.barrier()
    });
}

#[test]
fn memory_that_cannot_be_shared_is_refused_on_all_ranks() {
    Setup::mapped().run(2, |rank| {
        let (arena, plain) = (Arena::new(rank, 1), rank.buffer::<u8>(512)?);
        let kind = [ErrorKind::Invalid, ErrorKind::PeerFailed][rank.rank()];
        let wrong = |start: *mut u8, builder: warpwire::WindowBuilder<u8>| {
            let start = if rank.rank() == 0 { start } else { arena.start as *mut u8 };
            // SAFETY: no reference covers either memory.
            unsafe { builder.register(rank, start, 512) }
        };
        let (builder, words) = (Window::builder("wrong"), "only such memory can be registered");
        let (start, why) = match rank.gpu() {
            Some(_) => (plain.as_ptr().wrapping_add(256), "past the end of their allocation"),
            None => (plain.as_ptr(), words),
        };
        assert_error(wrong(start, builder.clone()), kind, &[why]);
        let pinned = rank.host_buffer::<u8>(512)?;
        assert_error(wrong(pinned.as_ptr(), builder.clone()), kind, &[words]);
        assert_error(wrong(null_mut(), builder.clone()), kind, &[words]);
        let odd = (arena.start + 16) as *mut u8;
        assert_error(wrong(odd, builder.clone()), kind, &["not aligned to 256 bytes"]);
        let cut = wrong(arena.start as *mut u8, builder.segment(Location::Host, 1));
        assert_error(cut, ErrorKind::Invalid, &["cannot be given segments"]);
        assert!(arena.register(rank, 0, 0)?.is_empty());
        Ok(())
    });
}
