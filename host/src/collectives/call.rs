//! Packs a call's description into the code that ranks compare, and explains it when their codes differ.

use warpwire_abi::FaultRecord;
use warpwire_kernels::collectives::{Disagreement, ROOT_SHIFT};
use warpwire_runtime::identity::digest;

use super::{DType, ReduceOp};

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "they are named after their calls")]
pub enum Operation {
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
    /// The exchange of the factors of a premultiplied sum.
    Factors,
}

/// `OPERATIONS`, `TYPES` and `REDUCTIONS` start with the variants of their enums, in order.
const OPERATIONS: [&str; 12] = [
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
    "premultiplied sum",
];
/// The types after [`DType`]'s come from Python, and the kernels move them as one of [`DType`]'s.
const TYPES: [&str; 23] = [
    "F64",
    "F32",
    "F16",
    "Bf16",
    "I64",
    "I32",
    "I16",
    "I8",
    "U64",
    "U32",
    "U16",
    "U8",
    "float8_e4m3fn",
    "float8_e5m2",
    "bool",
    "complex32",
    "complex64",
    "complex128",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
    "a type of another kind",
];
const REDUCTIONS: [&str; 8] = ["Sum", "Avg", "Min", "Max", "Product", "BitAnd", "BitOr", "BitXor"];

/// The fields of a code from its lowest bit: what each is, its width, and the names of its values.
const FIELDS: [(&str, u32, &[&str]); 4] = [
    ("which collective comes next", 4, &OPERATIONS),
    ("the element type", 5, &TYPES),
    ("the reduction", 3, &REDUCTIONS),
    ("the root", crate::MAX_RANKS.ilog2(), &[]),
];

const _: () = assert!(FIELDS[0].1 + FIELDS[1].1 + FIELDS[2].1 == ROOT_SHIFT);

/// The element type of a call, as ranks compare it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Elements {
    /// An index into [`TYPES`].
    Listed(u32),
    /// The hash of any other type's name. A label's code has no room for it, so it travels in the label's `note`.
    Unlisted(u64),
}

/// Set in a label's `note` when that is the hash of a type's name, rather than the identity of a window.
pub(super) const TYPE_NOTE: u64 = 1 << 63;

impl Elements {
    pub(super) fn of(dtype: DType) -> Self {
        Self::Listed(dtype as u32)
    }

    pub(super) fn named(name: &str) -> Self {
        let listed = TYPES.iter().position(|listed| *listed == name);
        listed.map_or_else(|| Self::Unlisted(digest(name)), |index| Self::Listed(index as u32))
    }

    /// What the kernels do for `op`. As in PyTorch's NCCL backend, the sum of booleans is "any". So is their
    /// maximum.
    pub(super) fn reduction(self, op: ReduceOp) -> ReduceOp {
        match (self, op) {
            (Self::Listed(index), ReduceOp::Sum) if TYPES[index as usize] == "bool" => {
                ReduceOp::Max
            }
            _ => op,
        }
    }
}

/// How to read the word that carries a message's tag.
#[derive(Clone, Copy, Debug)]
pub(super) enum TagForm {
    /// There is no word.
    Zero,
    Positive,
    Negative,
    /// The digest of a tag that has more than 64 bits.
    Huge,
    /// The digest of the tag and of an [unlisted](Elements::Unlisted) type.
    WithType,
}

fn describe_tag(form: u8, word: u64) -> String {
    match form {
        _ if form == TagForm::Negative as u8 => word.cast_signed().to_string(),
        _ if form == TagForm::Huge as u8 => "a number of more than 64 bits".into(),
        _ => word.to_string(),
    }
}

impl Operation {
    /// Returns the name of its call.
    pub fn name(self) -> &'static str {
        OPERATIONS[self as usize]
    }

    pub(super) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether every rank has an output of one size, so that it can be a window that peers write to.
    pub(super) fn is_for_all(self) -> bool {
        matches!(self, Self::AllReduce | Self::AllGather | Self::AllToAll | Self::Broadcast)
    }

    pub(super) fn code(self, elements: Elements, op: ReduceOp, root: usize) -> u32 {
        let listed = match elements {
            Elements::Listed(index) => index,
            Elements::Unlisted(_) => TYPES.len() as u32 - 1,
        };
        let fields = [self as u32, listed, op as u32, root as u32].into_iter().zip(FIELDS);
        fields.rfold(0, |code, (value, (_, bits, _))| code << bits | value)
    }
}

/// Explains the fault, if it is a mismatch between ranks that a collective's kernel found.
pub(super) fn explain_disagreement(record: &FaultRecord) -> Option<String> {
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
    } else if let [kind, their_form, own_form, ..] = field.to_le_bytes()
        && kind == Disagreement::Tag as u8
    {
        match [their_form, own_form].map(|form| form == TagForm::WithType as u8) {
            [true, true] => format!("the element type or the tag: rank {peer} gave another"),
            [false, false] => {
                let (theirs, mine) =
                    (describe_tag(their_form, theirs), describe_tag(own_form, mine));
                format!("the tag: rank {peer} gave {theirs}, and this rank {mine}")
            }
            _ => format!("the element type: rank {peer} gave another"),
        }
    } else if mine & TYPE_NOTE != 0 {
        format!("the element type: rank {peer} gave another")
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
