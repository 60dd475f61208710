//! The threads of a launch, and the memory of their blocks.
//!
//! A kernel's handles hold addresses that are good for one launch, and have no lifetime. They are not
//! `Send`, which keeps them out of statics, and so a thread-local is the only place where one could be
//! kept. That is why each launch has new threads, and keeps all its shared memory until they have ended.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use super::{Failure, FailureKind, Grid};
use crate::promise::Queues;

#[repr(align(128))]
struct Line(#[expect(dead_code, reason = "reached through pointers")] [u8; 128]);

/// What the blocks of one thread have in common.
pub(super) struct Worker {
    /// How many of them run at once.
    pub(super) room: usize,
    /// Shared memory for as many, while none of them has it.
    pub(super) spare: RefCell<Vec<*mut u8>>,
    pub(super) queues: Arc<Queues>,
}

/// Runs `work` on each of the launch's threads. When this returns, their thread-locals are gone.
pub(super) fn run_all(
    grid: Grid,
    work: &(dyn Fn(&Rc<Worker>) + Sync),
    report: &(dyn Fn(Failure) + Sync),
) {
    let resident = grid.resident.min(grid.blocks).max(1) as usize;
    let (workers, lines) =
        ((grid.workers as usize).clamp(1, resident), grid.shared_bytes.div_ceil(128));
    let (mut shared, queues) = (Box::<[Line]>::new_uninit_slice(resident * lines), Arc::default());
    let mut rest = &mut shared[..];
    thread::scope(|scope| {
        let spawn = |index| {
            let room = resident / workers + usize::from(index < resident % workers);
            let mine: &mut [MaybeUninit<Line>];
            (mine, rest) = std::mem::take(&mut rest).split_at_mut(room * lines);
            let queues = Arc::clone(&queues);
            thread::Builder::new().spawn_scoped(scope, move || {
                let start = mine.as_mut_ptr();
                let spare = (0..room).map(|block| start.wrapping_add(block * lines).cast());
                work(&Rc::new(Worker { room, spare: RefCell::new(spare.collect()), queues }));
            })
        };
        let refuse = |error| {
            let (kind, file) = (FailureKind::OutOfStacks, String::new());
            let message = format!("cannot start a thread for the emulator: {error}");
            report(Failure { kind, block: 0, thread: 0, file, line: 0, message });
        };
        let threads: Vec<_> =
            (0..workers).map(spawn).map_while(|thread| thread.map_err(refuse).ok()).collect();
        // The end of the scope alone would not wait for the destructors of thread-locals.
        let outcomes: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        if let Some(panic) = outcomes.into_iter().find_map(Result::err) {
            std::panic::resume_unwind(panic);
        }
    });
}
