//! Builds a package's GPU code into a static library.
//!
//! `#[kernel]` calls this as the host's build of the package expands it. A build script could not: cargo does not tell
//! it whether the package is only being checked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Mutex;

use crate::plan::Plan;
use crate::{Image, Result, archive, cubins, frames, nested, ptx, remainder, update};

/// A package's GPU code.
#[derive(Debug)]
pub struct Library {
    /// The name of the library, in `OUT_DIR`, and of the `warpwire_simt::code::Code` in it.
    pub symbol: String,
    /// For each kernel, by the name of the variable that states it, the fingerprint of its parameters and limits.
    pub fingerprints: BTreeMap<String, u64>,
    /// The source files that it was built from.
    pub sources: BTreeSet<PathBuf>,
}

impl Plan {
    /// Builds what is out of date.
    ///
    /// # Errors
    /// The cause, with the compiler's messages if it has any.
    pub fn build(&self) -> std::result::Result<Library, String> {
        self.try_build().map_err(|error| error.to_string())
    }

    fn try_build(&self) -> Result<Library> {
        let archs = self.archs()?;
        let built = self.in_parallel(&archs, |&arch| nested::build(self, arch, ["asm"]));
        // The package's library and its unit tests can be compiled at once.
        let cache = nested::lock_folder(self, "cubins")?;
        let (mut images, mut stated, mut sources) =
            (Vec::new(), ptx::Statements::new(), BTreeSet::new());
        for (&arch, built) in archs.iter().zip(built) {
            let ([module], files) = built?;
            let module = ptx::take_statements(&module, &mut stated)?;
            frames::check(&module)?;
            let file = self.ptx_file(arch);
            update(&file, &ptx::with_limits(&remainder::exact(&module), &stated))?;
            images.push(Image { file, arch, cubin: None });
            sources.extend(files);
        }
        images.extend(cubins::assemble(self, &images, &cache.folder)?);
        let symbol = format!("warpwire_code_{}", self.unique_name());
        archive::write(self, &symbol, &images)?;
        let fingerprints = stated.into_iter().map(|(name, one)| (name, one.fingerprint)).collect();
        Ok(Library { symbol, fingerprints, sources })
    }

    /// Does `work` on each item, on as many threads as cargo has jobs.
    pub(crate) fn in_parallel<T: Sync, R: Send>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> R + Sync,
    ) -> Vec<R> {
        let jobs = self.get("NUM_JOBS").parse().unwrap_or(1);
        let (queue, done) = (Mutex::new(items.iter().enumerate()), Mutex::new(BTreeMap::new()));
        std::thread::scope(|scope| {
            for _ in 0..items.len().min(jobs) {
                scope.spawn(|| {
                    for (index, item) in std::iter::from_fn(|| queue.lock().ok()?.next()) {
                        let result = work(item);
                        done.lock().expect("no thread panics with it").insert(index, result);
                    }
                });
            }
        });
        done.into_inner().expect("no thread panics with it").into_values().collect()
    }
}
