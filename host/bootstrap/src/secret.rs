//! The secret that a job's ranks have in common before they meet.

use std::sync::OnceLock;

use super::{Token, key_file, wire};
use crate::{Result, variables};

/// What to do about ranks whose secrets differ.
pub(super) const REMEDY: &str = "set WARPWIRE_JOB_KEY to the same random text on every rank, or \
    unset it everywhere and give every host the same ~/.warpwire/key";

pub(super) struct Secret {
    pub(super) text: String,
    /// Where it came from, for an error.
    pub(super) source: String,
}

impl Secret {
    /// `WARPWIRE_JOB_KEY`, or else the user's key file. The variable replaces the file, so that it
    /// serves hosts that share no home.
    pub(super) fn of_user() -> Result<Self> {
        let name = variables::JOB_KEY;
        if let Some(text) = variables::variable(name) {
            return Ok(Self { text, source: name.to_owned() });
        }
        let (path, key) = key_file::read_or_make()?;
        Ok(Self { text: mix(&key, b"key file"), source: path.display().to_string() })
    }

    /// For ranks that are all in this process, which need no file.
    pub(super) fn of_process() -> Result<Self> {
        static TOKEN: OnceLock<Result<Token>> = OnceLock::new();
        let token = TOKEN.get_or_init(wire::random_token).clone()?;
        let given = variables::variable(variables::JOB_KEY).unwrap_or_default();
        Ok(Self { text: mix(&token, given.as_bytes()), source: "its process's secret".to_owned() })
    }
}

/// A key for one `purpose`, which reveals neither `secret` nor the keys for other purposes.
pub(super) fn mix(secret: &[u8], purpose: &[u8]) -> String {
    blake3::keyed_hash(&blake3::derive_key("warpwire secret", secret), purpose).to_string()
}
