//! The user's key: a private file of random text, made on first use.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::wire;
use crate::{Result, ensure, error};

const NAME: &str = "key";
/// The shortest key that is accepted. Those that warpwire makes are twice as long.
const FEWEST_BYTES: usize = 16;
const MOST_BYTES: u64 = 4096;

/// Returns the key's path and the key. The file is in the home directory, which hosts often share. Failing that it
/// is in a folder of this machine, which still serves a job on one host. `TMPDIR` is not used, since it can differ
/// between ranks.
pub(super) fn read_or_make() -> Result<(PathBuf, Vec<u8>)> {
    // Under `sudo -E` the home is another user's, who could not enter a folder that root had made.
    let borrowed = |home: &Path| user() == 0 && fs::metadata(home).is_ok_and(|it| it.uid() != 0);
    let home = std::env::home_dir().filter(|home| home.is_absolute() && !borrowed(home));
    let local = ["/tmp", "/dev/shm"].map(|at| Path::new(at).join(format!("warpwire-{}", user())));
    first_usable(home.map(|home| home.join(".warpwire")).into_iter().chain(local))
}

fn first_usable(folders: impl IntoIterator<Item = PathBuf>) -> Result<(PathBuf, Vec<u8>)> {
    let mut failures = Vec::new();
    for folder in folders {
        let path = folder.join(NAME);
        match load(&folder, &path) {
            Ok((facts, text)) => return Ok((path.clone(), checked(&path, &facts, &text)?)),
            Err(cause) => failures.push(format!("{}: {cause}", path.display())),
        }
    }
    Err(error!(
        System,
        "cannot keep a key file ({}); set WARPWIRE_JOB_KEY to the same random text on every rank",
        failures.join("; ")
    ))
}

/// Refuses a key that is short or not private. Falling back on another folder would be wrong, since the other ranks
/// may be using this file.
fn checked(path: &Path, facts: &Metadata, text: &[u8]) -> Result<Vec<u8>> {
    let (path, key) = (path.display(), text.trim_ascii());
    ensure!(
        is_private(facts),
        "other users have access to the key file {path} (mode {:o}); remove it, and a new one is \
         made, or `chmod 600` it if nobody can have read it",
        facts.mode() & 0o777
    );
    ensure!(
        key.len() >= FEWEST_BYTES,
        "the key file {path} has fewer than {FEWEST_BYTES} characters; remove it, and a new one is made"
    );
    Ok(key.to_vec())
}

fn load(folder: &Path, path: &Path) -> io::Result<(Metadata, Vec<u8>)> {
    unless_it_exists(DirBuilder::new().mode(0o700).create(folder))?;
    // In a folder that all can write, such as /tmp, somebody else may have taken the name first.
    if fs::symlink_metadata(folder)?.uid() != user() {
        return Err(io::Error::other("its folder belongs to another user"));
    }
    let open = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = match open() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            make(folder, path).and_then(|()| open())
        }
        opened => opened,
    }?;
    let (facts, mut text) = (file.metadata()?, Vec::new());
    if !facts.is_file() || facts.uid() != user() {
        return Err(io::Error::other("it is not a regular file of this user's"));
    }
    file.take(MOST_BYTES).read_to_end(&mut text)?;
    Ok((facts, text))
}

/// Creates the file atomically, and private. If several ranks do so at once, on any host, the first wins.
fn make(folder: &Path, path: &Path) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    if !is_private(&draft.as_file().metadata()?) {
        return Err(io::Error::other("its file system cannot keep a file private"));
    }
    let key = u128::from_le_bytes(wire::random_token().map_err(io::Error::other)?);
    writeln!(draft, "{key:032x}")?;
    draft.as_file().sync_all()?;
    unless_it_exists(draft.persist_noclobber(path).map(drop).map_err(|refusal| refusal.error))
}

fn unless_it_exists(made: io::Result<()>) -> io::Result<()> {
    made.or_else(|why| if why.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(why) })
}

fn is_private(facts: &Metadata) -> bool {
    facts.mode() & 0o077 == 0
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn ranks_that_start_together_make_one_private_key() {
        let (home, start) = (tempfile::tempdir().unwrap(), Barrier::new(16));
        let folder = home.path().join("keys");
        let rank = || {
            start.wait();
            first_usable([folder.clone()]).unwrap()
        };
        let found = std::thread::scope(|scope| {
            [(); 16].map(|()| scope.spawn(rank)).map(|thread| thread.join().unwrap())
        });
        assert!(found.iter().all(|one| *one == found[0]));
        let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
        assert_eq!((mode(&folder), mode(&found[0].0)), (0o700, 0o600));
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        assert_ne!(first_usable([home.path().join("other")]).unwrap().1, found[0].1);
    }

    #[test]
    fn a_home_that_cannot_hold_a_key_is_passed_over() {
        let root = tempfile::tempdir().unwrap();
        let [absent, file, spare] = ["no/home", "file", "spare"].map(|name| root.path().join(name));
        fs::write(&file, "").unwrap();
        let found = first_usable([absent.clone(), file.clone(), spare.clone()]).unwrap();
        assert_eq!(found.0, spare.join(NAME));
        let error = first_usable([absent, file]).unwrap_err().to_string();
        assert!(error.contains("no/home/key") && error.contains("set WARPWIRE_JOB_KEY"), "{error}");
    }

    #[test]
    fn a_key_that_is_no_secret_is_refused_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(NAME);
        for (text, mode, words) in [
            ("long enough to be a key", 0o644, "other users have access"),
            ("long enough to be a key", 0o620, "(mode 620)"),
            ("\n", 0o600, "fewer than 16 characters"),
        ] {
            fs::write(&path, text).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            let error = first_usable([folder.path().into(), folder.path().join("spare")]);
            assert!(error.unwrap_err().to_string().contains(words), "{words}");
            assert_eq!(fs::read_to_string(&path).unwrap(), text);
        }
    }
}
