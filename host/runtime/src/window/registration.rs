//! What all handles to one rank's window share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use warpwire_bootstrap::{Result, Token};

use super::{Offloaded, Suspendable};
use crate::collective::CollectiveCall;
use crate::communicator::Member;
use crate::inspector::Listing;
use crate::live::Live;
use crate::memory::{Buffer, Memory, Residency};
use crate::network::Registered;
use crate::rank::Rank;
use crate::symmetric::{Multicast, Source, Symmetric, or_warn};

static LIVE: Live<Registration> = Live::new();

pub(crate) struct Registration {
    /// The rank that made it.
    pub(crate) owner: Token,
    pub(crate) name: String,
    pub(crate) memory: Symmetric,
    /// The number of the collective call that made it.
    pub(crate) number: u64,
    /// The bytes of each rank.
    pub(crate) sizes: Vec<usize>,
    /// The least of `sizes`, which every rank has.
    pub(crate) common: usize,
    /// Whether the memory is the caller's.
    pub(crate) borrowed: bool,
    pub(crate) residency: Arc<Residency>,
    pub(crate) offloaded: Mutex<Option<Offloaded>>,
    pub(crate) checked: Option<Arc<warpwire_check::Window>>,
    /// Whether the window has been bound to a multicast address, on all ranks.
    is_bound: AtomicBool,
    /// That is gone while it is suspended.
    multicast: Mutex<Option<Multicast>>,
    /// The multicast address, the network's words, each rank's address, each rank's size, and the residency's flag. It is
    /// never suspended.
    table: Arc<Memory>,
    me: usize,
    registered: Option<Registered>,
    _listed: Option<Listing>,
}

/// The words of a table before the first address.
const HEAD: usize = 3;

impl Registration {
    /// Collective: allocates or maps the memory, exposes it to the network, and writes the kernels' table.
    pub(crate) fn new(
        rank: &Member,
        call: &mut CollectiveCall<'_>,
        (name, element): (&str, usize),
        sizes: Vec<usize>,
        source: Result<Source>,
    ) -> Result<Arc<Self>> {
        let (number, borrowed) = (call.number(), matches!(source, Ok(Source::Borrowed { .. })));
        let memory = Symmetric::new(rank, call, source)?;
        let registered = rank.network.as_ref().map(|network| network.register(call)).transpose()?;
        let me = rank.control.link.rank;
        if let Some(registered) = &registered {
            registered.expose(call, &memory.own, 0..sizes[me], &sizes)?;
        }
        let checked =
            rank.control.checked.get().map(|checker| checker.window(number, name, element, &sizes));
        checked.as_ref().map(|window| memory.own.shadow.get_or_init(|| window.part(me).clone()));
        let _listed = rank.inspector.as_ref().map(|one| one.list_window(name, sizes[me]));
        let [keys, id] = registered.as_ref().map_or([0; 2], Registered::table_prefix);
        let head: [u64; HEAD] = [0, keys, id];
        let words = sizes.iter().map(|&bytes| bytes as u64).collect();
        let words = [head.into(), memory.table(), words, vec![0]].concat();
        let fill = || {
            let table = Arc::new(Memory::private(rank.device, size_of_val(&words[..]))?);
            table.initialise(bytemuck::cast_slice(&words))?;
            let flag =
                Buffer::whole(table.clone(), 2 * words.len()).slice(2 * words.len() - 1..)?;
            Ok((table, Arc::new(Residency::new(format!("window {name:?}"), Some(flag)))))
        };
        let (table, residency) = call.all_ok(fill())?;
        memory.own.mapping().map(|mapping| mapping.residency.get_or_init(|| residency.clone()));
        let registration = Arc::new(Self {
            owner: rank.id,
            name: name.to_owned(),
            memory,
            number,
            common: sizes.iter().copied().min().unwrap_or(0),
            sizes,
            borrowed,
            residency,
            offloaded: Mutex::new(None),
            checked,
            is_bound: AtomicBool::new(false),
            multicast: Mutex::new(None),
            table,
            me,
            registered,
            _listed,
        });
        LIVE.add(rank.id, &registration);
        Ok(registration)
    }

    /// The live windows of `rank`, by number.
    pub(crate) fn all_of(rank: &Rank) -> Vec<Arc<Self>> {
        LIVE.of(rank.id)
    }

    pub(crate) fn is_bound(&self) -> bool {
        self.is_bound.load(Ordering::Relaxed)
    }

    /// Collective: gives the window a multicast address, or else leaves it without one on all ranks.
    pub(crate) fn bind(&self, rank: &Rank, call: &mut CollectiveCall<'_>) -> Result<()> {
        let publish = |address: u64| self.table.initialise(&address.to_ne_bytes());
        let bound = self.memory.bind(rank, call, self.common).and_then(|bound| {
            call.all_ok(publish(bound.as_ref().map_or(0, |bound| bound.range.address)))
                .map(|()| bound)
        });
        self.is_bound.store(bound.is_ok(), Ordering::Relaxed);
        *self.multicast.lock() = bound.or_else(|cause| publish(0).and(Err(cause)))?;
        Ok(())
    }

    /// Where kernels find each rank's address, and each rank's size.
    pub(crate) fn tables(&self) -> [u64; 2] {
        [HEAD, HEAD + self.sizes.len()].map(|words| self.table.address + 8 * words as u64)
    }

    /// Returns a description that is the same on every rank, and differs from any other window's.
    pub(crate) fn describe(&self) -> String {
        format!("{:?} (made in collective call {})", self.name, self.number)
    }
}

impl Suspendable for Registration {
    fn number(&self) -> u64 {
        self.number
    }

    fn memory(&self) -> &Symmetric {
        &self.memory
    }

    fn residency(&self) -> &Arc<Residency> {
        &self.residency
    }

    fn offloaded(&self) -> &Mutex<Option<Offloaded>> {
        &self.offloaded
    }

    fn withdraw(&self) {
        self.multicast.lock().take().into_iter().for_each(Multicast::unbind);
        self.registered.iter().for_each(Registered::withdraw);
    }

    fn expose(&self, rank: &Rank, call: &mut CollectiveCall<'_>) -> Result<()> {
        if self.is_bound() {
            // Others may have taken the switch's room meanwhile.
            or_warn(rank, self.bind(rank, call))?;
        }
        let Some(registered) = &self.registered else { return Ok(()) };
        registered.expose(call, &self.memory.own, 0..self.sizes[self.me], &self.sizes)
    }
}
