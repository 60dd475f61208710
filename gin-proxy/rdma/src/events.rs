//! A NIC's asynchronous events. They tell what no completion does, such as why this end refused a peer's request.

use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Nic;
use crate::sys::{self, *};

impl Nic {
    /// What the NIC has reported since it was opened, each kind once and the latest last, as a clause to append to an
    /// error. It is empty if there is nothing to tell.
    pub fn reports(&self) -> String {
        // The lock also keeps another thread from taking the event for which this one would then wait.
        let mut known = self.reported.lock();
        while let Some(event) = self.next_event() {
            let Some(words) = self.explain(&event) else { continue };
            known.retain(|older| *older != words);
            known.push(words);
        }
        match known.is_empty() {
            true => String::new(),
            false => format!("; {self} has reported that {}", known.join(", then that ")),
        }
    }

    fn next_event(&self) -> Option<sys::ibv_async_event> {
        let (get, acknowledge) = (self.api().ibv_get_async_event?, self.api().ibv_ack_async_event?);
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the context is open, and keeps its descriptor.
        unsafe {
            let events = BorrowedFd::borrow_raw((*self.context()).async_fd);
            let ready =
                poll(&mut [PollFd::new(&events, PollFlags::IN)], Some(&Timespec::default()));
            (ready == Ok(1) && get(self.context(), &raw mut event) == 0).then(|| {
                acknowledge(&raw mut event);
                event
            })
        }
    }

    fn explain(&self, event: &sys::ibv_async_event) -> Option<&'static str> {
        let of_port = match event.event_type {
            IBV_EVENT_QP_ACCESS_ERR => return Some("it refused a peer's key or address"),
            IBV_EVENT_QP_REQ_ERR => return Some("it found a peer's request invalid"),
            IBV_EVENT_QP_FATAL | IBV_EVENT_CQ_ERR => return Some("one of its queues failed"),
            IBV_EVENT_DEVICE_FATAL => return Some("the device failed"),
            IBV_EVENT_PORT_ERR => "its link went down",
            IBV_EVENT_PORT_ACTIVE => "its link came up",
            IBV_EVENT_GID_CHANGE => "its addresses (GIDs) changed",
            IBV_EVENT_LID_CHANGE => "its LID changed",
            IBV_EVENT_PKEY_CHANGE => "its partitions changed",
            _ => return None,
        };
        // SAFETY: those events name a port.
        (unsafe { event.element.port_num } == i32::from(self.port.number)).then_some(of_port)
    }
}
