//! Names the kernel whose lane overflows its stack. Rust's own handler knows only the stacks of threads, and would
//! leave a bare segmentation fault.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::Write;
use std::mem::{MaybeUninit, transmute, zeroed};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use super::lane;
use super::stacks::STACK_BYTES;

/// The largest page, and so the largest guard below a stack.
const GUARD_BYTES: usize = 64 << 10;
const HANDLER_STACK_BYTES: usize = 64 << 10;

static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

thread_local! {
    static KERNEL: Cell<&'static str> = const { Cell::new("") };
}

/// Lives as long as a thread runs lanes. It holds the stack for the handler, unless the thread had one.
pub(super) struct Watch(Option<Box<[MaybeUninit<u8>]>>);

impl Watch {
    pub(super) fn new(kernel: &'static str) -> Self {
        KERNEL.set(kernel);
        // SAFETY: all zeroes are valid for these structs, the handler has the form that the flags say, and `drop`
        // takes the stack back.
        unsafe {
            PREVIOUS.get_or_init(|| {
                let (mut ours, mut previous): (libc::sigaction, libc::sigaction) = zeroed();
                ours.sa_sigaction = on_fault as *const () as usize;
                ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
                libc::sigaction(libc::SIGSEGV, &raw const ours, &raw mut previous);
                previous
            });
            let mut current: libc::stack_t = zeroed();
            libc::sigaltstack(null(), &raw mut current);
            Self((current.ss_flags & libc::SS_DISABLE != 0).then(|| {
                let mut memory = Box::new_uninit_slice(HANDLER_STACK_BYTES);
                let stack = libc::stack_t {
                    ss_sp: memory.as_mut_ptr().cast(),
                    ss_flags: 0,
                    ss_size: memory.len(),
                };
                libc::sigaltstack(&raw const stack, null_mut());
                memory
            }))
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if self.0.is_some() {
            let none = libc::stack_t { ss_sp: null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
            // SAFETY: no handler is running on it.
            unsafe { libc::sigaltstack(&raw const none, null_mut()) };
        }
    }
}

/// A lane may hold locks, so the process cannot go on.
fn report(address: usize) {
    lane::with(|lane| {
        let below = std::ptr::from_ref(lane).addr().wrapping_sub(address);
        if below > STACK_BYTES + GUARD_BYTES {
            return;
        }
        let mut message = std::io::Cursor::new([0; 512]);
        let _ = writeln!(
            message,
            "warpwire: thread {} of block {} has overflowed its {} KiB of stack in kernel `{}`. Look for an endless \
             recursion, and keep large arrays in a buffer or in shared memory",
            lane.index,
            lane.block.index,
            STACK_BYTES >> 10,
            KERNEL.get()
        );
        // SAFETY: that much of the buffer is written.
        unsafe {
            libc::write(
                libc::STDERR_FILENO,
                message.get_ref().as_ptr().cast(),
                message.position() as usize,
            )
        };
        std::process::abort()
    });
}

unsafe extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Plain = unsafe extern "C" fn(c_int);
    type Informed = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    let Some(previous) = PREVIOUS.get() else { return };
    // SAFETY: the system passes a valid `info`, and the previous handler has the form that its flags say.
    unsafe {
        if lane::running() {
            report((*info).si_addr().addr());
        }
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous, null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                transmute::<usize, Informed>(handler)(signal, info, context)
            }
            handler => transmute::<usize, Plain>(handler)(signal),
        }
    }
}
