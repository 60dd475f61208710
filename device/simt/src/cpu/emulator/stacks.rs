//! The process's pool of lane stacks.

use std::sync::{Mutex, MutexGuard, PoisonError};

use corosensei::stack::DefaultStack;

/// The most lanes that can be resident in a process. A stack and its guard page are two of the
/// 65,530 mappings that Linux allows by default, and the rest of the program needs some.
pub const MAX_LANES: usize = 28_672;

/// Unoptimised, a kernel's inlined calls each keep their own slots: 300 KiB for an MoE dispatch. Only
/// the pages that a lane touches take memory, as long as the stack is too small for a huge page.
pub(super) const STACK_BYTES: usize = 1536 << 10;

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

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::super::{Grid, run};

    #[test]
    fn a_lane_has_room_for_several_unoptimised_moe_calls() {
        let grid = Grid {
            blocks: 1,
            threads: 32,
            shared_bytes: 0,
            resident: 1,
            workers: 1,
            seed: 0,
            observed: Default::default(),
        };
        let total = AtomicUsize::new(0);
        let lane = || {
            let frame = [1_u8; 1 << 20];
            total.fetch_add(black_box(&frame)[0].into(), Ordering::Relaxed);
        };
        run("test", grid, &lane, &|failure| panic!("{failure:?}"));
        assert_eq!(total.into_inner(), 32);
    }
}
