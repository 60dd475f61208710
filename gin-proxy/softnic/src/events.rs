//! Asynchronous events, and the descriptor that is readable while there are any.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rustix::event::{EventfdFlags, eventfd};
use warpwire_rdma::sys::ibv_event_type;

pub(super) struct Events {
    /// The context owns it, so that it is closed with that.
    descriptor: Weak<OwnedFd>,
    unread: VecDeque<ibv_event_type>,
}

impl Events {
    pub(super) fn new() -> io::Result<(Self, Arc<OwnedFd>)> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE;
        let descriptor = Arc::new(eventfd(0, flags)?);
        Ok((Self { descriptor: Arc::downgrade(&descriptor), unread: VecDeque::new() }, descriptor))
    }

    pub(super) fn raise(&mut self, event: ibv_event_type) {
        if self
            .descriptor
            .upgrade()
            .is_some_and(|fd| rustix::io::write(fd, &1_u64.to_ne_bytes()).is_ok())
        {
            self.unread.push_back(event);
        }
    }

    pub(super) fn take(&mut self) -> Option<ibv_event_type> {
        rustix::io::read(self.descriptor.upgrade()?, &mut [0; 8]).ok()?;
        self.unread.pop_front()
    }
}
