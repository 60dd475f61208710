//! Work that outlasts its stream. Its rank may leave meanwhile, and peers must still wait for it.

use std::time::Duration;

use super::mark::End;
use super::{Queue, Stream};

const NAP: Duration = Duration::from_millis(5);

impl Drop for Stream {
    fn drop(&mut self) {
        let links = self.used.get_mut().iter().map(|devcomm| &devcomm.comm.0.control.link);
        let leases: Vec<_> = links.filter_map(|link| link.lease()).collect();
        if leases.is_empty() {
            return;
        }
        match &self.queue {
            Queue::Cpu(queue) => drop(queue.keep(leases)),
            Queue::Cuda(queue) => {
                let is_ahead = |end: &End| end.is_reached().is_ok_and(|reached| !reached);
                let Some(end) = End::of(queue).ok().flatten().filter(is_ahead) else { return };
                let thread = std::thread::Builder::new().name("warpwire-parting".into());
                let _ = thread.spawn(move || {
                    while is_ahead(&end) {
                        std::thread::sleep(NAP);
                    }
                    drop(leases);
                });
            }
        }
    }
}
