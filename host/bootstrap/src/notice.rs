//! Warnings that a user must see, whether or not the program collects logs.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;

use parking_lot::Mutex;

/// Logs a warning, or prints it on stderr if the program collects no logs. A process gives each text
/// once, however many ranks and communicators it has.
pub fn warn_once(text: impl Display) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let text = text.to_string();
    if !GIVEN.lock().insert(text.clone()) {
        return;
    }
    if tracing::dispatcher::get_default(|logs| logs.is::<tracing::subscriber::NoSubscriber>()) {
        let _ = std::io::stderr().write_all(format!("warpwire: {text}\n").as_bytes());
    } else {
        tracing::warn!("{text}");
    }
}
