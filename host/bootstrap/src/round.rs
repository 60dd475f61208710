//! One round of a collective call: what each rank sends to the bootstrap root, and what the root answers.
//!
//! The root compares the ranks' arguments, so a rank hears only the outcome and the values that are meant for it.
//! Its answer grows with the job only if those values do.

use serde::{Deserialize, Serialize};

use crate::{Error, Result, error, name_ranks};

/// What one rank brings to a round.
#[derive(Serialize, Deserialize)]
pub struct Part {
    /// What must be equal on all ranks, by name.
    pub fields: Vec<(String, String)>,
    /// Its value, or the error that it has instead.
    pub outcome: Result<Payload>,
}

/// A rank's value in a round.
#[derive(Serialize, Deserialize)]
pub enum Payload {
    /// For every rank.
    ToAll(Vec<u8>),
    /// Values for single ranks, each with its receiver.
    ToEach(Vec<(usize, Vec<u8>)>),
}

/// What the bootstrap root tells a rank at the end of a round.
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// The ranks disagree, or their values are too large.
    Refused(Error),
    /// The first rank that had an error.
    Failed {
        /// That rank.
        rank: usize,
        /// Its error.
        cause: Error,
    },
    /// The values in rank order, each with how many ranks in a row gave it.
    Gathered(Vec<(usize, Vec<u8>)>),
    /// The values for this rank, each with its sender.
    Dealt(Vec<(usize, Vec<u8>)>),
}

/// Returns one answer for all ranks, or one for each. The values in an answer take at most `limit` bytes.
pub(super) fn settle(parts: Vec<Part>, limit: usize) -> Vec<Answer> {
    if let Some(error) = disagreement(&parts) {
        return vec![Answer::Refused(error)];
    }
    let (mut runs, mut hands) = (Vec::<(usize, Vec<u8>)>::new(), Vec::new());
    let size = parts.len();
    for (rank, part) in parts.into_iter().enumerate() {
        match part.outcome {
            Err(cause) => return vec![Answer::Failed { rank, cause }],
            Ok(Payload::ToAll(value)) => match runs.last_mut() {
                Some((count, last)) if *last == value => *count += 1,
                _ => runs.push((1, value)),
            },
            Ok(Payload::ToEach(values)) => {
                hands.resize(size, Vec::new());
                for (to, value) in values.into_iter().filter(|(to, _)| *to < size) {
                    hands[to].push((rank, value));
                }
            }
        }
    }
    let bytes = |values: &Vec<(usize, Vec<u8>)>| values.iter().map(|one| one.1.len()).sum();
    let most = hands.iter().map(bytes).fold(bytes(&runs), usize::max);
    let refusal = if most > limit {
        error!(Invalid, "a collective call can bring a rank {limit} bytes, not {most}")
    } else if hands.is_empty() {
        return vec![Answer::Gathered(runs)];
    } else if runs.is_empty() {
        return hands.into_iter().map(Answer::Dealt).collect();
    } else {
        error!(Mismatch, "the ranks are at different steps of a collective call")
    };
    vec![Answer::Refused(refusal)]
}

/// Names the first field that differs, and who gave what.
fn disagreement(parts: &[Part]) -> Option<Error> {
    let first = &parts[0].fields;
    let index =
        (0..first.len()).find(|&i| parts.iter().any(|part| part.fields.get(i) != first.get(i)))?;
    let mut camps: Vec<(&str, Vec<usize>)> = Vec::new();
    for (rank, part) in parts.iter().enumerate() {
        let value = part.fields.get(index).map_or("nothing", |(_, value)| value);
        match camps.iter_mut().find(|(other, _)| *other == value) {
            Some((_, ranks)) => ranks.push(rank),
            None => camps.push((value, vec![rank])),
        }
    }
    let camps: Vec<_> = camps
        .iter()
        .take(8)
        .map(|(value, ranks)| format!("{} gave {value}", name_ranks(ranks)))
        .collect();
    Some(error!(Mismatch, "ranks disagree on {}: {}", first[index].0, camps.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answers(payloads: Vec<Payload>, limit: usize) -> String {
        let parts =
            payloads.into_iter().map(|payload| Part { fields: Vec::new(), outcome: Ok(payload) });
        format!("{:?}", settle(parts.collect(), limit))
    }

    #[test]
    fn equal_values_travel_once() {
        let payloads = (0..4096).map(|rank| Payload::ToAll(vec![u8::from(rank == 7)]));
        assert_eq!(answers(payloads.collect(), 3), "[Gathered([(7, [0]), (1, [1]), (4088, [0])])]");
    }

    #[test]
    fn a_rank_is_dealt_only_its_own() {
        let payloads =
            [vec![(1, vec![1]), (0, vec![2])], vec![], vec![(1, vec![3])]].map(Payload::ToEach);
        let dealt = "[Dealt([(0, [2])]), Dealt([(0, [1]), (2, [3])]), Dealt([])]";
        assert_eq!(answers(payloads.into(), 2), dealt);
    }

    #[test]
    fn too_much_or_a_mixture_is_refused() {
        let too_much = "[Refused(a collective call can bring a rank 3 bytes, not 4)]";
        assert_eq!(answers([1, 2].map(|byte| Payload::ToAll(vec![byte; 2])).into(), 3), too_much);
        assert_eq!(
            answers([0; 2].map(|to| Payload::ToEach(vec![(to, vec![0; 2])])).into(), 3),
            too_much
        );
        let mixed = answers(vec![Payload::ToAll(Vec::new()), Payload::ToEach(Vec::new())], 3);
        assert!(mixed.contains("different steps"), "{mixed}");
    }
}
