//! Takes signals one at a time, in a process with one thread.

use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

use rustix::process::{self, Pid, Signal};

/// A signal that ends the job.
#[derive(Clone, Copy)]
pub(super) struct Interruption {
    pub(super) signal: Signal,
    /// It came from the keyboard, so the terminal has sent it to the ranks too.
    pub(super) typed: bool,
}

impl Interruption {
    /// Sends the signal to `to`. One from the keyboard goes by `sigqueue`, so that the receiver can tell.
    pub(super) fn pass_on(self, to: Pid) -> io::Result<()> {
        if !self.typed {
            return Ok(process::kill_process(to, self.signal)?);
        }
        let nothing = libc::sigval { sival_ptr: std::ptr::null_mut() };
        // SAFETY: the call takes no pointer that is followed.
        let status = unsafe { libc::sigqueue(to.as_raw_pid(), self.signal.as_raw(), nothing) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// The signals are blocked, and so wait until they are asked for. A forked child inherits that.
#[derive(Clone, Copy)]
pub(super) struct Signals {
    taken: libc::sigset_t,
    original_mask: libc::sigset_t,
}

impl Signals {
    pub(super) fn block() -> Self {
        // SAFETY: zeroes are a valid set, the pointers are to live sets, and no handler is installed.
        unsafe {
            let [mut taken, mut original_mask] = [MaybeUninit::zeroed().assume_init(); 2];
            libc::sigemptyset(&raw mut taken);
            for signal in [libc::SIGCHLD, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP]
            {
                if libc::signal(signal, libc::SIG_DFL) == libc::SIG_IGN && signal == libc::SIGHUP {
                    // The job runs under nohup.
                    libc::signal(signal, libc::SIG_IGN);
                } else {
                    libc::sigaddset(&raw mut taken, signal);
                }
            }
            libc::sigprocmask(libc::SIG_BLOCK, &raw const taken, &raw mut original_mask);
            Self { taken, original_mask }
        }
    }

    /// Restores the original signal mask in a rank, between fork and exec.
    pub(super) fn unblock(&self) {
        // SAFETY: `original_mask` is an initialised set, and the old mask is not asked for.
        unsafe {
            libc::sigprocmask(
                libc::SIG_SETMASK,
                &raw const self.original_mask,
                std::ptr::null_mut(),
            )
        };
    }

    /// Sleeps until a signal comes, a child ends, or `patience` runs out.
    pub(super) fn wait(&self, patience: Option<Duration>) -> Option<Interruption> {
        let limit = patience.map(|time| libc::timespec {
            tv_sec: time.as_secs() as _,
            tv_nsec: time.subsec_nanos().into(),
        });
        let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: zeroes are a valid `siginfo_t`, and the pointers are to live values or null.
        let (number, origin) = unsafe {
            let mut info = MaybeUninit::<libc::siginfo_t>::zeroed().assume_init();
            (libc::sigtimedwait(&raw const self.taken, &raw mut info, limit), info.si_code)
        };
        let signal = Signal::from_named_raw(number).filter(|&signal| signal != Signal::CHILD)?;
        let has_key = [Signal::INT, Signal::QUIT].contains(&signal);
        let typed = has_key && [libc::SI_KERNEL, libc::SI_QUEUE].contains(&origin);
        Some(Interruption { signal, typed })
    }
}

pub(super) fn name(signal: i32) -> String {
    let known = signal_hook::low_level::signal_name(signal);
    known.map_or_else(|| format!("signal {signal}"), str::to_owned)
}
