//! No handle can leave the thread that it was made for. A static would keep it past its launch.

use std::marker::PhantomData;

use warpwire_device::*;

/// Its inherent constants hide the trait's, where their bounds hold.
struct Is<T>(PhantomData<T>);

impl<T: Send> Is<T> {
    const SEND: bool = true;
}

impl<T: Sync> Is<T> {
    const SYNC: bool = true;
}

trait Otherwise {
    const SEND: bool = false;
    const SYNC: bool = false;
}

impl<T> Otherwise for Is<T> {}

/// The names of those types that are `Send` or `Sync`.
macro_rules! portable {
    ($($ty:ty),*) => {
        Vec::from_iter([$((Is::<$ty>::SEND || Is::<$ty>::SYNC).then_some(stringify!($ty))),*].into_iter().flatten())
    };
}

#[test]
fn no_handle_is_send_or_sync() {
    let found = portable!(
        Atomic<u64>, Arrival<Block>, BarrierSession<Block>, Block, BulkBuffer<Block>, Counter, CounterTick, DevComm, Gin, HybridBarrier<Block>, LowLatency<Block, u32>, Peer, SharedMemory, Signal, SignalAdd, Span<u8>, Team, Thread, Ticket, UnevenView<u8>, View<u8>, Warp, WarpGroup, Vec16
    );
    assert_eq!(found, ["Vec16"], "only plain data is");
}
