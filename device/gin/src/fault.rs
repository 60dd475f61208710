//! Faults: recording the first one for the host, and telling the peers.

use core::mem::offset_of;
use core::panic::Location;

use warpwire_abi::foreign::Site;
use warpwire_abi::{CommHeader, Details, FaultKind, Layout, NO_PEER, Status, Text};
use warpwire_simt::{mem, thread};

use crate::caller::Caller;
use crate::{Atomic, DevComm, Ordering, Scope, fence};

/// The error of every device call. It shows that a fault has been recorded for the host and that the devcomm is
/// *poisoned*: no later launch runs on it.
///
/// It carries no details. Pass it up with `?`, and the host gets an error with the message, the source line,
/// the block and the thread. The nearest equivalent is an `ncclResult_t` other than `ncclSuccess`.
///
/// Where a call's documentation says that it *faults* on a bad argument, or *stops the thread*, the host sees
/// `ErrorKind::Kernel`. So it does after `fault!` or a panic.
///
/// # Wait faults
/// Any call that waits, whether for a signal, a counter, a flush, other ranks or room in a queue, can fail in
/// these ways:
///
/// | The host's `ErrorKind` | Cause |
/// |---|---|
/// | `Timeout` | The deadline passed. |
/// | `Aborted` | The host aborted, or an earlier fault poisoned the devcomm. |
/// | `PeerFailed` | A peer that the wait depends on faulted, aborted, died or left, or did not answer a get. |
/// | `System` | On the GDAKI route, the NIC completed a request with an error. |
///
/// Collective calls that transfer, wait or reduce also fail once any thread of the block has faulted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault;

/// The result of a device call, whose error is always a [`Fault`].
pub type Result<T> = core::result::Result<T, Fault>;

/// Records a fault with the kernel's own message, poisons the devcomm, and evaluates to the [`Fault`] to
/// return. The message takes up to four integers, each as a plain `{}`.
///
/// The host sees `ErrorKind::Kernel`. Use it where CUDA code would `assert` or `__trap`; unlike those, it
/// leaves the CUDA context usable.
///
/// ```
/// # use warpwire_device::prelude::*;
/// fn check(id: i64, experts: usize) -> Result<()> {
///     if id >= experts as i64 {
///         return Err(fault!("expert {} is out of range: there are {}", id, experts));
///     }
///     Ok(())
/// }
/// ```
#[macro_export]
macro_rules! fault {
    ($message:literal $(, $number:expr)* $(,)?) => {{
        if false {
            let _ = ::core::format_args!(::core::concat!($message) $(, $number)*);
        }
        $crate::__private::raise($message, [$($crate::__private::Number::encode($number)),*])
    }};
}

/// Like [`fault!`], for calls that have no `Result`: it also stops the thread.
macro_rules! stop {
    ($($message:tt)*) => {{
        $crate::fault!($($message)*);
        warpwire_simt::thread::exit()
    }};
}
pub(crate) use stop;

/// An integer that a fault's message can show.
pub trait Number {
    /// Its bits, and whether it is signed.
    fn encode(self) -> (u64, bool);
}

macro_rules! numbers {
    ($($number:ty)*) => {$(
        impl Number for $number {
            #[inline(always)]
            fn encode(self) -> (u64, bool) {
                (self as u64, <$number>::MIN != 0)
            }
        }
    )*};
}
numbers!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize);

/// Where a fault happened.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    /// The source file.
    pub file: &'a str,
    /// The source line.
    pub line: u32,
    /// The block.
    pub block: u32,
    /// The thread, within its block.
    pub thread: u32,
    /// Which of the library's calls the launch serves, or zero.
    pub call: u32,
    /// For a foreign kernel, the addresses of its file's name and of its own, in place of `file`.
    pub names: Option<[u64; 2]>,
}

impl<'a> Origin<'a> {
    #[inline(always)]
    pub(crate) fn here(caller: Caller, file: &'a str, line: u32) -> Self {
        let (block, thread) = (thread::block_idx(), thread::thread_idx());
        match caller.site() {
            None => Self { file, line, block, thread, call: thread::label(), names: None },
            Some(Site { kernel, file, line }) => {
                let (line, names) = (line as u32, Some([file, kernel]));
                Self { file: "", line, block, thread, call: 0, names }
            }
        }
    }

    #[inline(always)]
    fn write_names(self, text: &mut Text) {
        text.set(self.file, thread::keep_rolled);
        if let Some([file, kernel]) = self.names {
            // SAFETY: a site's names are such strings.
            let (file, kernel) = unsafe { (c_string(file), c_string(kernel)) };
            file.iter().chain(&[0]).chain(kernel).for_each(|&byte| {
                thread::keep_rolled();
                text.push(byte);
            });
        }
    }
}

/// The bytes at `address`, up to the first zero.
///
/// # Safety
/// There is such a string, and it never changes.
#[inline(always)]
pub(crate) unsafe fn c_string(address: u64) -> &'static [u8] {
    let (start, mut len) = (address as *const u8, 0);
    // SAFETY: the caller guarantees the bytes up to the zero.
    unsafe {
        while mem::load(start.add(len)) != 0 {
            thread::keep_rolled();
            len += 1;
        }
        core::slice::from_raw_parts(start, len)
    }
}

/// The body of [`fault!`].
#[inline(always)]
#[track_caller]
pub fn raise<const N: usize>(message: &'static str, numbers: [(u64, bool); N]) -> Fault {
    Caller::OURS.raise(message, numbers)
}

impl Caller {
    #[inline(always)]
    #[track_caller]
    pub(crate) fn raise<const N: usize>(self, message: &str, numbers: [(u64, bool); N]) -> Fault {
        self.raise_as(FaultKind::Invalid, NO_PEER, message, numbers)
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn raise_as<const N: usize>(
        self,
        kind: FaultKind,
        cause: u32,
        message: &str,
        numbers: [(u64, bool); N],
    ) -> Fault {
        const { assert!(N <= 4, "a fault's message takes at most four numbers") };
        // No loop here: LLVM does not unroll on a cold path, so the array would stay in local memory.
        let value = |i: usize| numbers.get(i).map_or(0, |number| number.0);
        let sign = |i: usize| numbers.get(i).map_or(0, |number| u32::from(number.1) << i);
        let (a, b, c, d) = (value(0), value(1), value(2), value(3));
        let (used, signed) = ((1 << N) - 1, sign(0) | sign(1) | sign(2) | sign(3));
        raise_cold(
            self,
            (kind, cause),
            Location::caller(),
            message,
            (used, signed),
            (a, b),
            (c, d),
        );
        Fault
    }
}

/// Takes scalars and pairs only. Anything larger is passed by address, which would give every
/// kernel a stack frame.
#[cold]
#[inline(never)]
fn raise_cold(
    caller: Caller,
    (kind, cause): (FaultKind, u32),
    at: &Location<'_>,
    message: &str,
    (used, signed): (u32, u32),
    (a, b): (u64, u64),
    (c, d): (u64, u64),
) {
    let details = Details { values: [a, b, c, d], used, signed };
    record_here(caller, kind, cause, Origin::here(caller, at.file(), at.line()), message, details);
}

#[inline(always)]
pub(crate) fn record_here(
    caller: Caller,
    kind: FaultKind,
    cause: u32,
    origin: Origin<'_>,
    message: &str,
    details: Details,
) {
    // SAFETY: the devcomm outlives the launch.
    unsafe { record(caller.resources(), kind, cause, origin, message, details) };
    // Only now, so that no thread can return a `Fault` that has not been recorded.
    thread::set_block_faulted();
    hold(caller);
}

/// Keeps a kernel that has failed from ending for as long as the host wishes, so that no later work on
/// its stream uses the result.
#[inline(always)]
pub(crate) fn hold(caller: Caller) {
    let status = caller.comm().header.status;
    // SAFETY: both words lie in the status, which outlives the launch.
    let word = |offset| unsafe { Atomic::<u32>::global(status + offset as u64, Scope::System) };
    let mut looked = 0;
    loop {
        thread::keep_rolled();
        let now = (thread::now_ns() >> 19) as u32 | 1;
        if now != looked {
            if word(offset_of!(Status, hold)).load(Ordering::Relaxed) == 0 {
                return;
            }
            word(offset_of!(Status, held)).store(now, Ordering::Relaxed);
            looked = now;
        }
        thread::pause();
    }
}

/// Poisons a devcomm. The first caller also writes the record and tells the direct peers.
///
/// # Safety
/// `resources` is the resource block of a live devcomm on the caller's machine.
#[inline(always)]
pub unsafe fn record(
    resources: u64,
    kind: FaultKind,
    cause: u32,
    origin: Origin<'_>,
    message: &str,
    details: Details,
) {
    // SAFETY: the block starts with its header, which never changes.
    let header = unsafe { *(resources as *const CommHeader) };
    let comm = DevComm::new(header, warpwire_simt::Routes::Direct);
    if comm.word::<u32>(Layout::POISON, Scope::Gpu).swap(1, Ordering::Relaxed) != 0 {
        return;
    }
    let status = comm.header.status as *mut Status;
    // SAFETY: the swap made this thread the record's only writer, and the host reads it only after
    // it has acquired `recorded`.
    unsafe {
        let record = &mut (*status).record;
        (record.kind, record.cause, record.details) = (kind as u32, cause, details);
        (record.block, record.thread, record.line) = (origin.block, origin.thread, origin.line);
        record.call = origin.call;
        origin.write_names(&mut record.file);
        record.message.set(message, thread::keep_rolled);
        Atomic::new(&raw mut (*status).recorded, Scope::System).store(1, Ordering::Release);
    }
    // A peer that gives up on seeing the flags must first see every signal sent before the fault.
    fence(Ordering::Release, Scope::System);
    let (me, direct) = (comm.header.rank, comm.direct());
    for peer in direct.peers().filter(|peer| *peer != direct.me()) {
        thread::keep_rolled();
        if let Some(theirs) = comm.resources_of(peer) {
            theirs.word::<u32>(Layout::FAULTED + 4 * me).store(1, Ordering::Relaxed);
            // The link may have no atomics. Of two ranks that fault at once, either will do.
            let first = theirs.word::<u32>(Layout::FIRST_FAULTED);
            if first.load(Ordering::Relaxed) == 0 {
                first.store(me + 1, Ordering::Relaxed);
            }
        }
    }
}

/// The result of a collective call whose threads voted on it.
#[inline(always)]
pub(crate) fn outcome_of(all_well: bool) -> Result<()> {
    if all_well { Ok(()) } else { Err(Fault) }
}
