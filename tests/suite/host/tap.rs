//! Stands between one rank and rank 0, to count or change what they say to each other.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// What went one way.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Flow {
    pub(crate) messages: usize,
    pub(crate) bytes: usize,
}

pub(crate) struct Tap {
    /// What the rank is to take for rank 0's address.
    pub(crate) address: SocketAddr,
    flows: [Arc<Mutex<Flow>>; 2],
}

impl Tap {
    /// `edit` can change the rank's first message.
    pub(crate) fn before(root: SocketAddr, edit: fn(&mut [u8])) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let tap = Self { address: listener.local_addr().unwrap(), flows: Default::default() };
        let [sent, received] = tap.flows.clone();
        std::thread::spawn(move || {
            let (rank, started) = (listener.accept().unwrap().0, Instant::now());
            let root_server = loop {
                match TcpStream::connect(root) {
                    Ok(root_server) => break root_server,
                    Err(cause) => assert!(started.elapsed().as_secs() < 60, "no rank 0: {cause}"),
                }
                std::thread::sleep(Duration::from_millis(5));
            };
            std::thread::scope(|scope| {
                for (from, to, flow, edit) in
                    [(&rank, &root_server, sent, edit), (&root_server, &rank, received, |_| ())]
                {
                    scope.spawn(move || {
                        let _ended = pass_on(from, to, &flow, edit);
                        to.shutdown(Shutdown::Write)
                    });
                }
            });
        });
        tap
    }

    /// Also gives what the rank sent and received meanwhile.
    pub(crate) fn during<T>(&self, work: impl FnOnce() -> T) -> (T, [Flow; 2]) {
        let now = |way: usize| *self.flows[way].lock().unwrap();
        let (before, result) = ([0, 1].map(now), work());
        let since = |way: usize| Flow {
            messages: now(way).messages - before[way].messages,
            bytes: now(way).bytes - before[way].bytes,
        };
        (result, [0, 1].map(since))
    }
}

fn pass_on(
    mut from: &TcpStream,
    mut to: &TcpStream,
    flow: &Mutex<Flow>,
    mut edit: fn(&mut [u8]),
) -> io::Result<()> {
    to.set_nodelay(true)?;
    loop {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let mut frame = length.to_vec();
        frame.resize(4 + u32::from_le_bytes(length) as usize, 0);
        from.read_exact(&mut frame[4..])?;
        std::mem::replace(&mut edit, |_| ())(&mut frame[4..]);
        let mut flow = flow.lock().unwrap();
        (flow.messages, flow.bytes) = (flow.messages + 1, flow.bytes + frame.len());
        drop(flow);
        to.write_all(&frame)?;
    }
}
