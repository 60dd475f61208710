//! Which files a rank writes. It keeps them through split, shrink and grow, where its rank changes.

use std::sync::Arc;

use warpwire_bootstrap as bootstrap;
use warpwire_bootstrap::{Result, ensure};

use super::sink::{Format, Sink};
use crate::collective::CollectiveCall;
use crate::settings::{self, Settings};
use crate::topology::Topology;

#[derive(Clone)]
pub(crate) struct Outputs {
    pub(super) sinks: Vec<Arc<Sink>>,
    /// Names the communicator.
    pub(super) comm: String,
    /// What `{rank}` stands for: the first rank that it had, or for an invited rank the next unused one.
    pub(super) number: usize,
    numbers_used: usize,
}

impl Outputs {
    /// Collective: numbers the ranks for `{rank}`, and opens their files. `kept` are the rank's outputs in the
    /// parent.
    pub(crate) fn agree(
        call: &mut CollectiveCall<'_>,
        (me, topology): (usize, &Topology),
        settings: &Settings,
        kept: Option<&Self>,
    ) -> Result<Self> {
        let patterns = [(Format::Metrics, &settings::METRICS), (Format::Trace, &settings::TRACE)];
        let patterns =
            patterns.map(|(format, setting)| Some(format).zip(settings.read(setting).ok()?));
        let inspects = patterns.iter().any(Option::is_some);
        let mine = |nonce| (kept.map(|kept| kept.numbers_used), inspects, nonce);
        let all = call.gather(bootstrap::random_token().map(mine))?;
        let used = all.iter().filter_map(|rank| rank.0).max().unwrap_or(0);
        let new_before = |end: usize| all[..end].iter().filter(|rank| rank.0.is_none()).count();
        let number = kept.map_or(used + new_before(me), |kept| kept.number);
        let open = |(format, pattern): &(Format, String)| Sink::open(*format, pattern, number);
        let sinks = match kept {
            Some(kept) => Ok(kept.sinks.clone()),
            None => patterns.iter().flatten().map(open).collect(),
        };
        if all.iter().any(|rank| rank.1) {
            let names = |sinks: &Vec<Arc<Sink>>| {
                Vec::from_iter(sinks.iter().map(|sink| sink.path.to_string_lossy().into_owned()))
            };
            let names = call.gather(sinks.as_ref().map(names).map_err(Clone::clone))?;
            call.all_ok(check_apart(me, topology, &names))?;
        }
        let comm = format!("{:08x}", u128::from_le_bytes(all[0].2) as u32);
        Ok(Self { sinks: sinks?, comm, number, numbers_used: used + new_before(all.len()) })
    }
}

/// Fails if another process of this machine names the same file, since they would overwrite each other.
fn check_apart(me: usize, topology: &Topology, names: &[Vec<String>]) -> Result<()> {
    let here = &topology.places[me];
    for (rank, there) in topology.places.iter().enumerate() {
        let shared = names[me].iter().find(|name| names[rank].contains(name));
        ensure!(
            there.machine != here.machine || there.process == here.process || shared.is_none(),
            "ranks {me} and {rank} would both write {:?}; put {{rank}} in its name",
            shared.map_or("", String::as_str)
        );
    }
    Ok(())
}
