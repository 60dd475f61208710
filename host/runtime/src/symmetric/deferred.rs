//! Symmetric memory that each rank allocates alone, and that its direct peers map when they get round to it.
//!
//! No step waits for another rank. The memory has one part, and a mailbox of its own, whose name is its label.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use parking_lot::Mutex;
use warpwire_bootstrap::{Mailbox, OrCannot, Result, Token};

use super::{Symmetric, mapping};
use crate::memory::Physical;

pub(super) struct Deferred {
    mailbox: Mailbox,
    /// This rank's memory once it is allocated, and the peers to which it has been posted.
    own: Mutex<Option<(Physical, BTreeSet<usize>)>>,
}

impl Deferred {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { mailbox: Mailbox::open()?, own: Mutex::default() })
    }

    pub(super) fn label(&self) -> Token {
        self.mailbox.name
    }

    /// Drops the handles and descriptors, which would keep the memory from being freed.
    pub(super) fn forget(&self) {
        *self.own.lock() = None;
        drop(self.mailbox.collect());
    }
}

impl Symmetric {
    /// Allocates this rank's memory unless that is done, and lets `peer` map it.
    pub(crate) fn open_to(&self, peer: usize) -> Result<()> {
        let Some(deferred) = &self.deferred else { return Ok(()) };
        let mut own = deferred.own.lock();
        if !self.mapping().is_mapped(0) {
            *own = Some((self.mapping().allocate_part(0)?, BTreeSet::new()));
        }
        if let (Some((physical, told)), Some(&mailbox)) = (&mut *own, self.strangers.get(&peer))
            && !told.contains(&peer)
        {
            match Mailbox::post(mailbox, self.label, physical.export()?.as_fd()) {
                Ok(()) => _ = told.insert(peer),
                // It may have left, and still have a message for this rank on its way.
                Err(cause) => tracing::debug!(%cause, "rank {peer} cannot map this rank's memory"),
            }
        }
        Ok(())
    }

    /// Returns false if `peer` is a direct one whose memory has not come yet. It first maps all that has.
    pub(crate) fn reaches(&self, peer: usize) -> Result<bool> {
        let (Some(deferred), Some(theirs)) = (&self.deferred, &self.mapped[peer]) else {
            return Ok(true);
        };
        if self.strangers.contains_key(&peer) && !mapping(theirs).is_mapped(0) {
            for (label, fd) in deferred.mailbox.collect().cannot("receive shared memory")? {
                let mut imports = self.strangers.keys().filter_map(|&other| self.import(other));
                if let Some((_, memory)) = imports.find(|import| import.0 == label) {
                    memory.map(0, &Physical::import(self.own.device, fd)?)?;
                }
            }
        }
        Ok(mapping(theirs).is_mapped(0))
    }
}
