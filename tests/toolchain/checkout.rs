//! The project's own files.

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// Each text file at or under `start`, with its path from the checkout's root. Links, hidden files
/// and build outputs are left out.
pub(crate) fn files(start: impl AsRef<Path>) -> Vec<(PathBuf, String)> {
    let (start, full) = (start.as_ref(), Path::new(CHECKOUT).join(&start));
    let Ok(inside) = fs::read_dir(&full) else {
        return Vec::from_iter(fs::read_to_string(full).map(|text| (start.to_owned(), text)));
    };
    let wanted = inside.map(Result::unwrap).filter(|entry| {
        let name = entry.file_name();
        !(entry.path().is_symlink() || name == "target" || name.as_encoded_bytes()[0] == b'.')
    });
    wanted.flat_map(|entry| files(start.join(entry.file_name()))).collect()
}
