//! Holds the frame decoder and the receiver to a sequential model, whatever a peer sends.

use std::io::Write;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use warpwire_abi::{AtomicUpdate, Place};

use super::Tcp;
use super::connection::{Connection, MAX_READS, Order};
use super::frame::{Frame, Kind};
use super::landing::Landing;
use super::receipt::Receipt;
use super::receive::Receiving;
use crate::transport::Token;
use crate::{Region, Windows};

/// Longer inputs are cut, so that they always fit the socket's buffer.
const MOST_INPUT: usize = 32 << 10;
const MEMORY_BYTES: usize = 8448;
const WINDOW: u32 = 1;
/// The rest of the memory is guard bytes.
const OPEN: Range<u64> = 64..8256;
/// Where the answer to the one outstanding read belongs.
const ANSWER: Range<usize> = 8320..8336;

/// What a stream should do.
struct Model {
    memory: Vec<u8>,
    accepted: usize,
    /// How much of the stream is left after the frames that decide the outcome.
    unused: usize,
}

struct Violation;

/// The bytes that a place names, or `None` if the window does not exist.
fn locate(at: Place, bytes: u32) -> Result<Option<usize>, Violation> {
    let inside = at.offset >= OPEN.start && at.offset.saturating_add(bytes.into()) <= OPEN.end;
    match at.window == WINDOW && bytes > 0 {
        true if !inside => Err(Violation),
        known => Ok(known.then_some(at.offset as usize)),
    }
}

impl Model {
    fn run(&mut self, mut stream: &[u8]) -> Result<(), Violation> {
        let (mut questions, mut asking) = (0, true);
        while let Some((header, rest)) = stream.split_first_chunk() {
            let frame = Frame::decode(header).map_err(|_| Violation)?;
            assert_eq!(Frame::decode(&frame.encode()).ok(), Some(frame));
            let (payload, rest) = rest.split_at(frame.payload().min(rest.len()));
            let whole = payload.len() == frame.payload();
            match frame.kind {
                Kind::Value | Kind::Write => self.write(frame, payload, whole)?,
                // Whether one more is too many depends on when the others were answered.
                Kind::Read | Kind::Atomic if questions == MAX_READS => {
                    self.unused = stream.len();
                    break;
                }
                Kind::Read | Kind::Atomic => {
                    if let Some((word, update)) = locate(frame.at, frame.bytes)?.zip(frame.update) {
                        self.update(word, update)?;
                    }
                    questions += 1;
                }
                Kind::Answer if asking && frame.payload() == ANSWER.len() => {
                    self.memory[ANSWER][..payload.len()].copy_from_slice(payload);
                    asking = false;
                }
                Kind::NoAnswer if asking => asking = false,
                Kind::After if frame.at.window == 0 && frame.value == 0 => {}
                Kind::After if frame.at.window == 0 => break,
                Kind::Goodbye => break,
                Kind::Answer | Kind::NoAnswer | Kind::After => return Err(Violation),
            }
            (stream, self.accepted) = (rest, self.accepted + 1);
        }
        Ok(())
    }

    fn write(&mut self, frame: Frame, payload: &[u8], whole: bool) -> Result<(), Violation> {
        let to = locate(frame.at, frame.bytes)?;
        let (word, add) = frame.add.unwrap_or_default();
        let word = locate(word, 8)?;
        if word.is_some_and(|word| !word.is_multiple_of(8)) {
            return Err(Violation);
        }
        let value = frame.value.to_le_bytes();
        let data = if frame.kind == Kind::Value { &value[..frame.bytes as usize] } else { payload };
        if let Some(to) = to {
            self.memory[to..][..data.len()].copy_from_slice(data);
        }
        word.filter(|_| whole).map_or(Ok(()), |word| self.update(word, AtomicUpdate::Add(add)))
    }

    fn update(&mut self, word: usize, update: AtomicUpdate) -> Result<(), Violation> {
        if !word.is_multiple_of(8) {
            return Err(Violation);
        }
        let word = &mut self.memory[word..][..8];
        word.copy_from_slice(&update.after(bytemuck::pod_read_unaligned(word)).to_ne_bytes());
        Ok(())
    }
}

/// The first byte chooses how the stream is cut on its way. The rest is the stream.
pub fn frames(input: &[u8]) -> usize {
    let Some((&cut, stream)) = input[..input.len().min(MOST_INPUT)].split_first() else { return 0 };
    let mut model = Model { memory: vec![0xA5; MEMORY_BYTES], accepted: 0, unused: 0 };
    let expected = model.run(stream);

    let mut memory = vec![u64::from_ne_bytes([0xA5; 8]); MEMORY_BYTES / 8];
    let pieces = stream[..stream.len() - model.unused].chunks(usize::from(cut).pow(2) + 1);
    // SAFETY: the memory has that size, and outlives the call.
    let outcome = unsafe { receive(memory.as_mut_ptr() as u64, pieces) };
    assert_eq!(outcome.is_ok(), expected.is_ok(), "{outcome:?}");
    assert!(
        bytemuck::cast_slice::<_, u8>(&memory) == model.memory,
        "memory differs from the model"
    );
    model.accepted
}

/// # Safety
/// `address` is valid for `MEMORY_BYTES`.
unsafe fn receive<'a>(address: u64, pieces: impl Iterator<Item = &'a [u8]>) -> std::io::Result<()> {
    let windows = Arc::new(Windows::default());
    // SAFETY: the caller guarantees that `address` is valid for `MEMORY_BYTES`, and the table ends with this
    // call.
    windows.insert(WINDOW, unsafe { Region::new(address, OPEN, Arc::new(())) });
    let shared = Tcp::new(
        1,
        1,
        Vec::<(_, _, super::Socket)>::new(),
        windows,
        None,
        std::time::Duration::ZERO,
    )
    .expect("no transport")
    .shared;
    // A socket pair needs no port, and what is written to it can be read at once.
    let (mut peer, ours) = UnixStream::pair().expect("no socket pair");
    peer.set_nonblocking(true).and(ours.set_nonblocking(true)).expect("the sockets block");
    let mut connection = Connection::new(0, std::net::TcpStream::from(OwnedFd::from(ours)).into());
    let read = Frame::transfer(Kind::Read, Place::default(), ANSWER.len() as u32);
    let receipt = Receipt::new(Token { context: 0, batch: 0 }, 0, shared.clone());
    connection.order(Order::read(read, address + ANSWER.start as u64, false, &receipt));

    let (connection, landing) = (&mut connection, &mut Landing::InPlace);
    let mut receiving = Receiving { connection, landing, shared: &shared, substream: 0 };
    for piece in pieces {
        // The socket fills only once the receiver has stopped for good.
        if peer.write_all(piece).is_err() {
            break;
        }
        receiving.connection.readable = true;
        while receiving.run()? {}
    }
    Ok(())
}
