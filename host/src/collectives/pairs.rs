//! Sends and receives, alone and in batches.

use std::collections::HashMap;

use warpwire_bootstrap::ensure;
use warpwire_kernels::collectives::{self as kernels, BATCH, MAX_COUNT, Passage};
use warpwire_runtime::identity::digest;
use warpwire_runtime::layer::{self, Caller};
use warpwire_runtime::stream::Sequence;

use super::call::{Elements, Operation, TagForm};
use super::inspect::Seen;
use super::{Collectives, Operand, ReduceOp};
use crate::{Arg, Grid, Holds, Result, Stream};

/// Describes a send or a receive for [`Collectives::batch`], like one `ncclSend` or `ncclRecv` in a group.
#[derive(Clone, Debug)]
#[must_use = "pass this to Collectives::batch"]
pub struct Transfer {
    data: Operand,
    peer: usize,
    sends: bool,
    tag: (TagForm, u64),
}

impl Transfer {
    /// Describes a send of `data` to `peer`.
    pub fn send(data: impl Into<Operand>, peer: usize) -> Self {
        Self { data: data.into(), peer, sends: true, tag: (TagForm::Zero, 0) }
    }

    /// Describes a receive into `data` of the next message from `peer`, which must have the same type and length.
    pub fn recv(data: impl Into<Operand>, peer: usize) -> Self {
        Self { data: data.into(), peer, sends: false, tag: (TagForm::Zero, 0) }
    }

    /// Sets a tag, which must be equal in a send and its receive. The default is 0. NCCL has no tags.
    ///
    /// Unlike MPI's tags it never selects a message. Messages arrive in the order of their sends, and a receive
    /// with another tag is a `Mismatch`.
    pub fn tag(self, tag: usize) -> Self {
        Self { tag: (if tag == 0 { TagForm::Zero } else { TagForm::Positive }, tag as u64), ..self }
    }

    /// Returns the call's code and the tag's word, which the two ends compare.
    fn label(&self) -> (u32, u64) {
        let ((form, tag), elements) = (self.tag, self.data.elements);
        let (form, note) = match elements {
            Elements::Listed(_) => (form, tag),
            Elements::Unlisted(name) => (TagForm::WithType, digest((name, form as u8, tag))),
        };
        (Operation::Transfer.code(elements, ReduceOp::Sum, form as usize), note)
    }
}

/// The transfers of one launch, each with its number of blocks and its passage.
struct Launch<'a>(&'a [(&'a Transfer, usize, Passage)]);

// SAFETY: `Transfers` is `repr(C)`, and each address is bound with `holds`.
unsafe impl Arg<kernels::Transfers> for Launch<'_> {
    unsafe fn bind(self, holds: &mut Holds) -> kernels::Transfers {
        let mut next_block = 0;
        let mut all: Vec<_> = (self.0.iter())
            .map(|&(transfer @ Transfer { data, peer, sends, .. }, blocks, passage)| {
                kernels::Transfer {
                    // SAFETY: the caller uses the result only as a parameter of the call that `holds` belongs to.
                    data: unsafe { data.bytes.bind(holds) },
                    count: (data.bytes.len() / data.dtype.size()) as u64,
                    tag: transfer.label().1,
                    call: transfer.label().0,
                    peer: *peer as u32,
                    first_block: {
                        next_block += blocks;
                        (next_block - blocks) as u32
                    },
                    blocks: blocks as u16,
                    sends: *sends,
                    passage,
                }
            })
            .collect();
        all.resize(BATCH, kernels::Transfer { first_block: u32::MAX, ..all[0] });
        kernels::Transfers(std::array::from_fn(|index| all[index]))
    }
}

impl Collectives {
    /// Sends `data` to `peer`, like `ncclSend`. Messages from one rank to another arrive in order.
    ///
    /// A short message waits in the peer's staging. A long one, or the fifth in a row, blocks the stream until the
    /// peer receives, so ranks that send to each other must use a [`batch`](Self::batch).
    ///
    /// # Errors
    /// `Invalid` if `peer` is out of range, and the [shared errors](Self#errors).
    #[track_caller]
    pub fn send(&self, stream: &Stream, data: impl Into<Operand>, peer: usize) -> Result<()> {
        self.batch(stream, &[Transfer::send(data, peer)])
    }

    /// Receives the next message from `peer` into `data`, like `ncclRecv`.
    ///
    /// # Errors
    /// `Invalid` if `peer` is out of range, and the [shared errors](Self#errors), with `Mismatch` if the message
    /// has another type, length or tag.
    #[track_caller]
    pub fn recv(&self, stream: &Stream, data: impl Into<Operand>, peer: usize) -> Result<()> {
        self.batch(stream, &[Transfer::recv(data, peer)])
    }

    /// Runs sends and receives together, as if between `ncclGroupStart` and `ncclGroupEnd`, so that their order
    /// among different peers does not matter. Only the ranks that they name take part.
    ///
    /// # Errors
    /// `Invalid` if a peer is out of range or a receive overlaps another of the transfers, and the
    /// [shared errors](Self#errors).
    #[track_caller]
    pub fn batch(&self, stream: &Stream, transfers: &[Transfer]) -> Result<()> {
        let _caller = Caller::note();
        self.or_abort(Operation::Transfer, || {
            let rounds = self.rounds(transfers)?;
            let firsts = rounds.iter().filter(|((repeat, _), _)| *repeat == 0);
            let direction = |one: &Transfer| &self.directions[one.peer][usize::from(one.sends)];
            let mut directions = Vec::from_iter(firsts.map(|(_, one)| direction(one)));
            let seen = transfers.iter().map(|&Transfer { ref data, peer, sends, .. }| Seen {
                name: if sends { "send" } else { "recv" },
                direction: Some((sends, peer)),
                bytes: data.bytes.len(),
            });
            let launch = || self.inspected(stream, seen, || self.launch_rounds(stream, &rounds));
            Sequence::run_in_all(&mut directions, stream, launch)
        })
    }

    fn launch_rounds(&self, stream: &Stream, rounds: &[((usize, usize), &Transfer)]) -> Result<()> {
        let (comm, channels) = (self.devcomm.comm(), &self.channels);
        // A round has at most a send and a receive, which must run together.
        let most_blocks = comm.sms().max(2);
        let mut rest = rounds;
        while let Some(&((repeat, _), _)) = rest.first() {
            let fitting = rest.iter().take(BATCH.min(most_blocks));
            let mut count = fitting.take_while(|((other, _), _)| *other == repeat).count();
            count -= usize::from(rest.get(count).is_some_and(|next| next.0 == rest[count - 1].0));
            let share = channels.fifos.min(1 << (most_blocks / count).ilog2());
            let launch: Vec<_> = (rest[..count].iter())
                .map(|&(_, transfer @ &Transfer { ref data, peer, sends, .. })| {
                    let pieces = data.bytes.len().div_ceil(channels.piece_bytes);
                    let passage = channels.passage(sends, peer, data.bytes.len())?;
                    Ok((transfer, pieces.next_power_of_two().min(share), passage))
                })
                .collect::<Result<_>>()?;
            let grid = Grid::new(launch.iter().map(|one| one.1).sum(), self.geometry().threads);
            let name = match &launch[..] {
                [(only, ..)] if only.sends => "send",
                [_] => "recv",
                _ => "batch",
            };
            self.devcomm.launch(
                stream,
                layer::for_call(name, grid),
                kernels::transfer(channels, Launch(&launch)),
            )?;
            rest = &rest[count..];
        }
        Ok(())
    }

    /// Checks the transfers, and sorts them into rounds: first by how many earlier ones have the same peer and
    /// direction, and then by the distance from sender to receiver, modulo the ranks. Both ends find the same
    /// round, so a batch that takes several launches cannot deadlock.
    fn rounds<'a>(&self, transfers: &'a [Transfer]) -> Result<Vec<((usize, usize), &'a Transfer)>> {
        let (me, ranks) = (self.devcomm.comm().rank(), self.geometry().ranks);
        let (mut repeats, mut rounds) = (HashMap::new(), Vec::new());
        for transfer @ &Transfer { ref data, peer, sends, .. } in transfers {
            ensure!(peer < ranks, "peer {peer} is out of range: the job has {ranks} ranks");
            ensure!(data.factor.is_none(), "only the input of a sum can have a factor");
            let count = data.count("message")?;
            ensure!(count as u64 <= MAX_COUNT, "a message has {count} elements; the limit is 2^40");
            let repeat =
                repeats.entry((peer, sends)).and_modify(|repeat| *repeat += 1).or_insert(0);
            let distance = if sends { ranks + peer - me } else { ranks + me - peer } % ranks;
            rounds.push(((*repeat, distance), transfer));
        }
        let mut by_address: Vec<_> =
            transfers.iter().filter(|one| !one.data.bytes.is_empty()).collect();
        by_address.sort_by_key(|transfer| transfer.data.address());
        let (mut any_end, mut received_end) = (0, 0);
        for Transfer { data, peer, sends, .. } in by_address {
            ensure!(
                data.address() >= if *sends { received_end } else { any_end },
                "a message for or from rank {peer} overlaps another, and one of them is received"
            );
            any_end = any_end.max(data.address() + data.bytes.len());
            received_end = if *sends { received_end } else { any_end };
        }
        rounds.sort_by_key(|(round, _)| *round);
        Ok(rounds)
    }
}

/// Sets the tag as [`Transfer::tag`] does, but to an integer of any size and sign, written in decimal.
pub fn any_tag(transfer: Transfer, tag: &str) -> Transfer {
    match (tag.parse(), tag.parse::<i64>()) {
        (Ok(natural), _) => transfer.tag(natural),
        (_, Ok(negative)) => {
            Transfer { tag: (TagForm::Negative, negative.cast_unsigned()), ..transfer }
        }
        _ => Transfer { tag: (TagForm::Huge, digest(tag)), ..transfer },
    }
}
