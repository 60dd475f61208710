//! The code in which ranks tell each other of a call, and the words for when they disagree.

use warpwire_abi::FaultRecord;
use warpwire_kernels::collectives::Disagreement;

use super::{DType, ReduceOp};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operation {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Gather,
    Scatter,
    Broadcast,
    AllToAll,
    AllToAllUneven,
    Barrier,
    Transfer,
}

/// These three are in the order of their enums.
const OPERATIONS: [&str; 11] = [
    "all_reduce",
    "reduce",
    "reduce_scatter",
    "all_gather",
    "gather",
    "scatter",
    "broadcast",
    "all_to_all",
    "all_to_all_uneven",
    "barrier",
    "send or recv",
];
const DTYPES: [&str; 12] =
    ["F64", "F32", "F16", "Bf16", "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8"];
const REDUCTIONS: [&str; 5] = ["Sum", "Avg", "Min", "Max", "Product"];

/// The fields of a code from its lowest bit: what each is, its width, and the names of its values.
const FIELDS: [(&str, u32, &[&str]); 4] = [
    ("which collective comes next", 4, &OPERATIONS),
    ("the element type", 4, &DTYPES),
    ("the reduction", 4, &REDUCTIONS),
    ("the root, or a message's tag", crate::MAX_RANKS.ilog2(), &[]),
];

impl Operation {
    pub(super) fn name(self) -> &'static str {
        OPERATIONS[self as usize]
    }

    pub(super) fn code(self, dtype: DType, op: ReduceOp, root: usize) -> u32 {
        let fields = [self as u32, dtype as u32, op as u32, root as u32].into_iter().zip(FIELDS);
        fields.rfold(0, |code, (value, (_, bits, _))| code << bits | value)
    }
}

/// The fault in words, if it is a disagreement that a collective's kernel found.
pub(crate) fn explain_disagreement(record: &FaultRecord) -> Option<String> {
    if !record.message.bytes().starts_with(Disagreement::MESSAGE.as_bytes()) {
        return None;
    }
    let [field, peer, theirs, mine] = record.details.values;
    let what = if field == Disagreement::Call as u64 {
        let (what, theirs, mine) = first_difference(theirs, mine)?;
        format!("{what}: rank {peer} gave {theirs}, and this rank {mine}")
    } else if field == Disagreement::Incoming as u64 {
        format!("the size: rank {peer} gave {theirs} elements, and this rank expects {mine}")
    } else if field == Disagreement::Outgoing as u64 {
        format!("the size: rank {peer} expects {theirs} elements, and this rank gave {mine}")
    } else {
        let name = |note| if note == 0 { "a buffer" } else { "a window" };
        match (name(theirs), name(mine)) {
            (theirs, mine) if theirs == mine => format!(
                "the output: rank {peer} gave another window or offset, or only one of the two \
                 works in place"
            ),
            (theirs, mine) => {
                format!("the output: rank {peer} gave {theirs}, and this rank {mine}")
            }
        }
    };
    Some(format!("ranks disagree on {what}"))
}

fn first_difference(mut theirs: u64, mut mine: u64) -> Option<(&'static str, String, String)> {
    FIELDS.into_iter().find_map(|(what, bits, names)| {
        let [theirs, mine] = [&mut theirs, &mut mine].map(|code| {
            let value = *code as usize % (1 << bits);
            *code >>= bits;
            names.get(value).map_or_else(|| value.to_string(), ToString::to_string)
        });
        (theirs != mine).then_some((what, theirs, mine))
    })
}
