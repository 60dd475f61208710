//! Symmetric windows.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use warpwire_device::View;

use crate::bootstrap::Token;
use crate::memory::{self, Memory, Symmetric};
use crate::network::Registered;
use crate::{Arg, Buffer, Communicator, Holds, Result};

/// Elements at the same place on every rank, which peers can put to and get from. A kernel takes
/// `&Window<T>` as a `View<T>`.
///
/// Clones and slices share the memory, and launches and graphs keep it alive. Dropping a window
/// waits for nobody, and is safe while peers still put to it: each rank's part is freed once the
/// ranks that can reach it have dropped theirs too, or died.
#[derive(Clone)]
pub struct Window<T> {
    comm: Communicator,
    registration: Arc<Registration>,
    local: Buffer<T>,
}

pub(crate) struct Registration {
    /// The rank that made it.
    pub(crate) owner: Token,
    pub(crate) name: String,
    number: u64,
    memory: Symmetric,
    /// The address of the keys, the id, and then each rank's address.
    table: Memory,
    _registered: Option<Registered>,
}

impl<T: Pod> Window<T> {
    pub(crate) fn new(comm: &Communicator, name: &str, len: usize) -> Result<Self> {
        let mut call = comm.0.control.begin("window");
        call.expect("name", format_args!("{name:?}"))
            .expect("element size", size_of::<T>())
            .expect("length", len);
        let number = call.number();
        let registered =
            comm.0.network.as_ref().map(|network| network.register(&mut call)).transpose()?;
        let memory = Symmetric::collectively(&comm.0, &mut call, memory::bytes_of::<T>(len), Ok)?;
        if let Some(registered) = &registered {
            registered.expose(&mut call, &memory.own, 0..len * size_of::<T>())?;
        }
        let prefix = registered.as_ref().map_or([0; 2], Registered::table_prefix);
        let words = [&prefix[..], &memory.table()].concat();
        let table = Memory::private(comm.0.device, size_of_val(&words[..]))
            .and_then(|table| table.initialise(bytemuck::cast_slice(&words)).map(|()| table));
        let registration = Registration {
            owner: comm.0.id,
            name: name.to_owned(),
            number,
            memory,
            table: call.all_ok(table)?,
            _registered: registered,
        };
        let local = Buffer::whole(registration.memory.own.clone(), len);
        Ok(Self { comm: comm.clone(), registration: Arc::new(registration), local })
    }

    /// How many elements each rank has.
    pub fn len(&self) -> usize {
        self.local.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.local.is_empty()
    }

    /// This rank's elements.
    pub fn local(&self) -> Buffer<T> {
        self.local.clone()
    }

    /// The elements in `range`, on every rank.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(self.with(self.local.slice(range)?))
    }

    /// The same bytes as elements of `U`. Their address and size must allow it.
    pub fn cast<U: Pod>(&self) -> Result<Window<U>> {
        Ok(self.with(self.local.cast()?))
    }

    fn with<U>(&self, local: Buffer<U>) -> Window<U> {
        Window { comm: self.comm.clone(), registration: self.registration.clone(), local }
    }

    /// Collective: drops the window on all ranks together. If no clone, launch or graph holds it
    /// any longer, its memory is free when this returns, or across a network soon after.
    pub fn close(self) -> Result<()> {
        let Self { comm, registration, local } = self;
        let which =
            format!("{:?} (made in collective call {})", registration.name, registration.number);
        drop((registration, local));
        comm.0.control.begin("close").expect("window", which).all_ok(Ok(()))
    }
}

// SAFETY: `View` is `repr(C)`, and `holds` gets the table and all the memory that it lists.
unsafe impl<T: Pod> Arg<View<T>> for &Window<T> {
    unsafe fn bind(self, holds: &mut Holds) -> View<T> {
        holds.0.push(self.registration.clone());
        // SAFETY: `local` is part of this rank's memory in that registration.
        unsafe {
            View::__new(self.registration.table.address + 16, self.local.offset, self.local.span())
        }
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of window {:?}", self.local, self.registration.name)
    }
}
