//! How the host's race checker is attached to a launch, whose emulator may be a library's.

use std::fmt;
use std::panic::Location;

use crate::event::Event;

/// A source line.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Site {
    /// The address of the file's name.
    file: usize,
    len: u32,
    line: u32,
}

impl Site {
    /// The line of `location`.
    #[inline]
    pub fn of(location: &'static Location<'static>) -> Self {
        let file = location.file();
        Self {
            file: file.as_ptr().expose_provenance(),
            len: file.len() as u32,
            line: location.line(),
        }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = std::ptr::with_exposed_provenance(self.file);
        // SAFETY: this is a constant string, of the program or of a library that is never unloaded.
        let file = unsafe {
            str::from_utf8_unchecked(std::slice::from_raw_parts(start, self.len as usize))
        };
        write!(f, "{file}:{}", self.line)
    }
}

/// Watches the blocks of one launch.
pub trait Observer: Sync {
    /// Its state for a block, which one CPU thread runs.
    type Block<'a>
    where
        Self: 'a;

    /// Starts to watch block `index`, whose shared memory has this address and size.
    fn open(&self, index: u32, shared: [u64; 2]) -> Self::Block<'_>;

    /// Returns the answer to `event`, or `None` if it makes a race.
    fn observe(
        block: &mut Self::Block<'_>,
        thread: u32,
        site: Site,
        event: &Event<'_>,
    ) -> Option<u64>;
}

/// A launch's [`Observer`], if it has one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Observed {
    hooks: Option<&'static Hooks>,
    /// The observer's address.
    observer: usize,
}

#[repr(C)]
#[derive(Debug)]
struct Hooks {
    open: unsafe extern "C" fn(usize, u32, &[u64; 2]) -> *mut (),
    observe: unsafe extern "C" fn(*mut (), u32, Site, &Event<'_>, &mut u64) -> bool,
    close: unsafe extern "C" fn(*mut ()),
}

/// An observer's state for one block.
pub(crate) struct Attached {
    hooks: &'static Hooks,
    block: *mut (),
}

impl Observed {
    /// # Safety
    /// `observer` outlives every run of a grid that has the result.
    pub unsafe fn by<O: Observer>(observer: &O) -> Self {
        let hooks = const { &Hooks { open: open::<O>, observe: observe::<O>, close: close::<O> } };
        Self { hooks: Some(hooks), observer: std::ptr::from_ref(observer).expose_provenance() }
    }

    pub(crate) fn attach(self, index: u32, shared: [u64; 2]) -> Option<Attached> {
        self.hooks.map(|hooks| Attached {
            hooks,
            // SAFETY: the caller of `by` guaranteed that the observer is alive.
            block: unsafe { (hooks.open)(self.observer, index, &shared) },
        })
    }
}

impl Attached {
    #[inline]
    pub(crate) fn observe(&self, thread: u32, site: Site, event: &Event<'_>) -> Option<u64> {
        let mut answer = 0;
        // SAFETY: the state came from these hooks. An observer runs no lane, so no other call is using it.
        unsafe { (self.hooks.observe)(self.block, thread, site, event, &mut answer) }
            .then_some(answer)
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { (self.hooks.close)(self.block) }
    }
}

unsafe extern "C" fn open<O: Observer>(observer: usize, index: u32, shared: &[u64; 2]) -> *mut () {
    // SAFETY: the caller passes the address of a live `O`.
    let observer = unsafe { &*std::ptr::with_exposed_provenance::<O>(observer) };
    Box::into_raw(Box::new(observer.open(index, *shared))).cast()
}

unsafe extern "C" fn observe<O: Observer>(
    block: *mut (),
    thread: u32,
    site: Site,
    event: &Event<'_>,
    answer: &mut u64,
) -> bool {
    // SAFETY: the caller passes what `open` returned, and has the only use of it.
    let block = unsafe { &mut *block.cast() };
    O::observe(block, thread, site, event).map(|found| *answer = found).is_some()
}

unsafe extern "C" fn close<O: Observer>(block: *mut ()) {
    // SAFETY: as above, for the last time.
    drop(unsafe { Box::<O::Block<'_>>::from_raw(block.cast()) });
}
