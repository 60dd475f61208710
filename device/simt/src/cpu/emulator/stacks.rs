//! The process's pool of lane stacks.

use std::sync::{Mutex, MutexGuard, PoisonError};

use corosensei::stack::DefaultStack;

/// The most lanes that can be resident in a process. A stack and its guard page are two of the
/// 65,530 mappings that Linux allows by default, and the rest of the program needs some.
pub const MAX_LANES: usize = 28_672;

/// Only the pages that a lane touches take memory.
const STACK_BYTES: usize = 256 << 10;

struct Pool {
    free: Vec<DefaultStack>,
    made: usize,
}

fn pool() -> MutexGuard<'static, Pool> {
    static POOL: Mutex<Pool> = Mutex::new(Pool { free: Vec::new(), made: 0 });
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn take(count: usize) -> Result<Vec<DefaultStack>, String> {
    let mut pool = pool();
    while pool.free.len() < count {
        if pool.made == MAX_LANES {
            return Err(format!(
                "this process already runs the emulator's limit of {MAX_LANES} threads"
            ));
        }
        let stack = DefaultStack::new(STACK_BYTES);
        pool.free.push(stack.map_err(|error| format!("cannot map a stack for a thread: {error}"))?);
        pool.made += 1;
    }
    let keep = pool.free.len() - count;
    Ok(pool.free.split_off(keep))
}

pub(super) fn give_back(stack: DefaultStack) {
    pool().free.push(stack);
}
