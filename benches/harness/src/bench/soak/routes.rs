//! The routes to soak, and connecting the job's ranks by one of them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use warpwire::{Builder, Communicator, ErrorKind, Route, SettingSource};

use crate::ranks::{Flags, connect_again, expects_fabric, gather};

/// Far less than the default, so that the staging wraps around often, and is all resident after the warm-up.
const STAGING_BYTES: usize = 1 << 20;

/// A way to connect the ranks.
pub(super) struct Way {
    pub(super) name: String,
    pub(super) hosts: usize,
    pub(super) route: Route,
    builder: Builder,
}

impl Way {
    /// Collective: a new communicator of the ranks of `job`.
    pub(super) fn connect(&self, job: &Communicator) -> warpwire::Result<Communicator> {
        connect(job, &self.builder)
    }
}

/// Collective: a new communicator of the ranks of `job`, with the soak's kernels.
pub(crate) fn connect(job: &Communicator, builder: &Builder) -> warpwire::Result<Communicator> {
    let comm = connect_again(job, builder)?;
    comm.load_kernels(&[
        "warpwire_harness_kernels::soak",
        "warpwire_harness_kernels::expert",
        "warpwire_harness_kernels::prefill",
    ])
    .map(|()| comm)
}

/// Collective: the ways that work here, and the name of each that is absent, with the reason.
pub(super) fn find(
    job: &Communicator,
    flags: &Flags,
) -> Result<(Vec<Way>, BTreeMap<String, String>)> {
    let builder = flags.builder()?;
    let (settings, ranks) = (builder.settings(), job.size());
    let given = |name| {
        settings.get(name).map(|one| one.value.filter(|_| one.source != SettingSource::Default))
    };
    let named = given("WARPWIRE_NET")?.and_then(|name| name.parse::<Route>().ok());
    let chaos = given("WARPWIRE_CHAOS")?.is_some();
    let asked = flags.hosts(ranks)?;
    let apart = if asked > 1 { asked } else { ranks };
    let machines = gather(job, &sysinfo::System::host_name().ok())?;

    let mut wanted = Vec::new();
    if let Some(route) = named {
        ensure!(ranks > 1 || route == Route::Direct, "the {route} route needs at least 2 ranks");
        wanted.push((route.to_string(), route, apart));
    } else {
        let mut routes = vec![Route::Tcp, Route::Verbs, Route::Gdaki];
        if machines.iter().all(|machine| *machine == machines[0]) {
            routes.extend([Route::VerbsSoft, Route::GdakiSoft]);
            wanted.extend((asked == 1).then(|| ("direct".to_owned(), Route::Direct, 1)));
        }
        routes.extend(expects_fabric(job, &builder)?.then_some(Route::Fabric));
        routes.extend(given("WARPWIRE_PLUGIN")?.map(|_| Route::Plugin));
        wanted.extend((asked == 1 && ranks > 2).then(|| ("mixed".to_owned(), Route::Tcp, 2)));
        let networks = routes.into_iter().filter(|_| apart > 1);
        wanted.extend(networks.map(|route| (route.to_string(), route, apart)));
    }

    let (mut ways, mut absent) = (Vec::new(), BTreeMap::new());
    for (name, route, hosts) in wanted {
        let (mut builder, hosts) = match route {
            // Chaos mode takes even direct peers through a proxy, which it chooses.
            Route::Direct => (builder.clone().hosts(1).set("WARPWIRE_NET", "auto"), 1),
            _ => (builder.clone().hosts(hosts).net(route), hosts),
        };
        if given("WARPWIRE_STAGING_BYTES")?.is_none() {
            builder = builder.set("WARPWIRE_STAGING_BYTES", STAGING_BYTES);
        }
        if named.is_none() && matches!(route, Route::VerbsSoft | Route::GdakiSoft) {
            // These would be meant for the real NICs.
            builder = builder.set("WARPWIRE_NICS", "").set("WARPWIRE_GID_INDEX", "");
        }
        if chaos && matches!(route, Route::Gdaki | Route::GdakiSoft) {
            let quirks = given("WARPWIRE_SOFTNIC")?
                .unwrap_or("reorder,adaptive-routing,late-reads".to_owned());
            builder = builder.set("WARPWIRE_CHAOS", "").set("WARPWIRE_SOFTNIC", quirks);
        }
        // This also has a GPU compile its kernels before the clock starts.
        let way = Way { name, hosts, route, builder };
        let optional = named.is_none() && matches!(route, Route::Verbs | Route::Gdaki);
        match way.connect(job) {
            Err(why) if optional && lacks_nic(job, &why)? => {
                absent.insert(way.name, why.to_string());
            }
            connected => {
                connected.with_context(|| format!("cannot connect by {}", way.name))?.barrier()?;
                ways.push(way);
            }
        }
        job.barrier()?;
    }
    Ok((ways, absent))
}

/// Collective, after all failed to connect: whether that is for want of a NIC. A rank that has one
/// only hears that a peer failed.
fn lacks_nic(job: &Communicator, why: &warpwire::Error) -> Result<bool> {
    Ok(gather(job, &(why.kind() == ErrorKind::Unavailable))?.contains(&true))
}
