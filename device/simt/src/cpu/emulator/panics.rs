//! Learns where a lane panicked. Only a panic hook is told the location.

use std::any::Any;
use std::cell::Cell;
use std::panic;
use std::sync::Once;

use super::lane;

thread_local! {
    static LAST_PLACE: Cell<Option<(String, u32)>> = const { Cell::new(None) };
}

/// Lanes panic quietly, since the host reports them. Other panics go to the hook that was there.
pub(super) fn install_hook() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if lane::running() {
                LAST_PLACE.set(info.location().map(|at| (at.file().to_owned(), at.line())));
            } else {
                previous(info);
            }
        }));
    });
}

/// The file, line and message of the panic that was just caught on this thread.
pub(super) fn describe(payload: &(dyn Any + Send)) -> (String, u32, String) {
    let (file, line) = LAST_PLACE.take().unwrap_or_default();
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied());
    (file, line, text.unwrap_or_default().to_owned())
}
