//! The host's owners of what the MoE kernels take.

use warpwire_kernels::moe::{self as kernels, Origin, Shape, Term};

use crate::{Arg, Bf16, Buffer, Communicator, Holds, Pod, Result, Window};

pub(super) struct Exchange {
    pub(super) shape: Shape,
    counts: Window<u32>,
    ids: Window<i64>,
    weights: Window<f32>,
    rows: Window<Bf16>,
    sums: Window<Bf16>,
    outbox: Window<Bf16>,
    calls: Buffer<u64>,
    taken: Buffer<u32>,
}

pub(super) struct Routing {
    received: Buffer<u32>,
    origins: Buffer<Origin>,
    expert_terms: Buffer<Term>,
    return_terms: Buffer<Term>,
}

pub(super) struct Tokens<'a> {
    pub(super) x: &'a Buffer<Bf16>,
    pub(super) ids: &'a Buffer<i64>,
    pub(super) weights: &'a Buffer<f32>,
}

/// Lays parts out one after another, each aligned for the widest access.
#[derive(Default)]
struct Plan {
    bytes: usize,
}

impl Plan {
    fn part<T: Pod>(
        &mut self,
        len: usize,
    ) -> impl FnOnce(&Window<u8>) -> Result<Window<T>> + use<T> {
        let start = self.bytes.next_multiple_of(256);
        self.bytes = start + len * size_of::<T>();
        let range = start..self.bytes;
        move |window| window.slice(range)?.cast()
    }
}

impl Exchange {
    pub(super) fn new(comm: &Communicator, shape: Shape) -> Result<Self> {
        let (hidden, topk) = (shape.hidden as usize, shape.topk as usize);
        let mut plan = Plan::default();
        let counts = plan.part(shape.mailboxes());
        let ids = plan.part(shape.inbox_tokens() * topk);
        let weights = plan.part(shape.inbox_tokens() * topk);
        let rows = plan.part(shape.inbox_tokens() * hidden);
        let sums = plan.part(shape.return_rows() * hidden);
        let all_mapped = comm.0.topology.direct.len() == comm.size();
        let outbox = plan.part(if all_mapped { 0 } else { shape.received_tokens() * hidden });
        let window = comm.window("moe", plan.bytes)?;
        Ok(Self {
            shape,
            counts: counts(&window)?,
            ids: ids(&window)?,
            weights: weights(&window)?,
            rows: rows(&window)?,
            sums: sums(&window)?,
            outbox: outbox(&window)?,
            calls: comm.buffer(shape.call_counts())?,
            taken: comm.buffer(super::local_experts(shape, comm.rank()).len() + 1)?,
        })
    }
}

impl Routing {
    pub(super) fn new(comm: &Communicator, shape: Shape) -> Result<Self> {
        let topk = shape.topk as usize;
        Ok(Self {
            received: comm.buffer(shape.blocks as usize)?,
            origins: comm.buffer(shape.received_tokens())?,
            expert_terms: comm.buffer(shape.received_tokens() * topk)?,
            return_terms: comm.buffer(shape.max_tokens as usize * topk)?,
        })
    }
}

/// Passes a struct of owners as the kernels' struct with the same fields.
macro_rules! bind_fields {
    ($owner:ty => $param:ident { $($field:ident),* }) => {
        // SAFETY: the kernels' structs are `repr(C)`, and each field is bound with `holds`.
        unsafe impl Arg<kernels::$param> for $owner {
            unsafe fn bind(self, holds: &mut Holds) -> kernels::$param {
                // SAFETY: the caller's promise covers the fields.
                unsafe { kernels::$param { $($field: self.$field.bind(holds)),* } }
            }
        }
    };
}

bind_fields!(&Exchange => Exchange { shape, counts, ids, weights, rows, sums, outbox, calls, taken });
bind_fields!(&Routing => Routing { received, origins, expert_terms, return_terms });
bind_fields!(Tokens<'_> => Tokens { x, ids, weights });
