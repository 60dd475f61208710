//! Writing `--output`, whole or not at all.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

pub(crate) struct Output {
    path: PathBuf,
}

impl Output {
    /// Makes sure that the file can be written and is not `input`, and leaves nothing behind.
    pub(crate) fn new(path: &Path, input: Option<&Path>) -> Result<Self> {
        // Renaming onto a link would replace the link, not the file that it names.
        let output = Self { path: fs::canonicalize(path).unwrap_or_else(|_| path.to_owned()) };
        output.attempt(|path| {
            let names_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
            ensure!(!path.is_dir() && !names_folder, "it is a directory");
            ensure!(path.is_file() || !path.try_exists()?, "it is not a regular file");
            let is_input = identity(path).is_some_and(|it| input.and_then(identity) == Some(it));
            ensure!(!is_input, "it is the --input file; give --output another name");
            draft_beside(path).map(drop)
        })?;
        Ok(output)
    }

    pub(crate) fn write(&self, bytes: &[u8]) -> Result<()> {
        self.attempt(|path| {
            let mut draft = draft_beside(path)?;
            draft.write_all(bytes)?;
            draft.as_file().sync_all()?;
            draft.persist(path).map_err(|refusal| refusal.error)?;
            Ok(())
        })
    }

    fn attempt(&self, step: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        step(&self.path).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// The device and inode of a file, which are the same under all its names.
fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|facts| (facts.dev(), facts.ino()))
}

/// A file that is removed unless it is renamed. The umask decides its permissions.
fn draft_beside(path: &Path) -> Result<NamedTempFile> {
    let folder = path.parent().context("it names no file")?;
    let mut options = tempfile::Builder::new();
    Ok(options
        .prefix(".warpwire-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)?)
}
