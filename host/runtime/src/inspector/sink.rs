//! An output file. All the ranks and communicators of a process that name it share it.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use warpwire_bootstrap::{OrCannot, Result, ensure};

use super::snapshot::Snapshot;
use super::{metrics, trace};

/// A file keeps the last figures of this many communicators that have closed.
const MOST_CLOSED: usize = 16;

static OPEN: Mutex<Vec<Weak<Sink>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Metrics,
    Trace,
}

pub(super) struct Sink {
    pub(super) path: PathBuf,
    pub(super) format: Format,
    /// Each rank's latest snapshot, in the order in which the ranks first reported.
    ranks: Mutex<Vec<Arc<Snapshot>>>,
}

impl Sink {
    /// `pattern` can hold `{rank}` and `{pid}`. The file is written at once, to see that it can be.
    pub(super) fn open(format: Format, pattern: &str, number: usize) -> Result<Arc<Self>> {
        let named = pattern.replace("{rank}", &number.to_string());
        let named = named.replace("{pid}", &std::process::id().to_string());
        let path = locate(Path::new(&named)).cannot(format_args!("write {named:?}"))?;
        let mut open = OPEN.lock();
        open.retain(|sink| sink.strong_count() > 0);
        if let Some(sink) = open.iter().filter_map(Weak::upgrade).find(|sink| sink.path == path) {
            ensure!(sink.format == format, "metrics and a trace cannot both go to {path:?}");
            return Ok(sink);
        }
        let sink = Arc::new(Self { path, format, ranks: Mutex::default() });
        sink.write(&[])?;
        open.push(Arc::downgrade(&sink));
        Ok(sink)
    }

    /// Writes the file again, with this rank's latest figures.
    pub(super) fn update(&self, latest: Arc<Snapshot>) -> Result<()> {
        let mut ranks = self.ranks.lock();
        match ranks.iter_mut().find(|old| (&old.comm, old.rank) == (&latest.comm, latest.rank)) {
            Some(old) => *old = latest,
            None => ranks.push(latest),
        }
        let mut closed: Vec<_> = ranks.iter().filter(|rank| !rank.open).cloned().collect();
        closed.dedup_by(|one, other| one.comm == other.comm);
        for oldest in &closed[..closed.len().saturating_sub(MOST_CLOSED)] {
            ranks.retain(|rank| rank.open || rank.comm != oldest.comm);
        }
        self.write(&ranks)
    }

    /// Replaces the file atomically, so that a reader never sees a part of it.
    fn write(&self, ranks: &[Arc<Snapshot>]) -> Result<()> {
        let replace = || {
            let mut draft = tempfile::Builder::new();
            let draft = draft.prefix(".warpwire-").permissions(Permissions::from_mode(0o666));
            let mut out = BufWriter::new(draft.tempfile_in(folder(&self.path))?);
            match self.format {
                Format::Metrics => metrics::write(&mut out, ranks),
                Format::Trace => trace::write(&mut out, ranks),
            }?;
            out.flush()?;
            out.into_parts().0.persist(&self.path).map(drop).map_err(|failure| failure.error)
        };
        replace().cannot(format_args!("write {:?}", self.path))
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Returns the canonical path of a file that may not exist yet, so that the rename replaces neither a link nor a
/// device.
fn locate(path: &Path) -> io::Result<PathBuf> {
    match fs::canonicalize(path) {
        Ok(found) if found.is_file() => Ok(found),
        Ok(_) => Err(io::Error::other("it is not a regular file")),
        Err(cause) if path.is_symlink() => Err(cause),
        Err(cause) => {
            let path = std::path::absolute(path)?;
            Ok(fs::canonicalize(folder(&path))?.join(path.file_name().ok_or(cause)?))
        }
    }
}
