//! Routing with an index of the rows, which can be expanded: the layouts of DeepEP V2.

use warpwire_bootstrap::ensure;
use warpwire_kernels::moe::prefill::Form;

use super::buffers::Index;
use super::checks::count_rows;
use super::{Prefill, Routing, TopK};
use crate::moe::check_len;
use crate::{Buffer, Result, Stream};

/// The buffers in which [`Prefill::route_indexed`] describes the rows that this rank will receive. They match the
/// fields of DeepEP's `EPHandle`.
#[derive(Clone, Copy, Debug)]
pub struct RowIndex<'a> {
    /// Whether the rows are *expanded*: a token has one for each of its experts here, ordered by expert, source rank
    /// and token, and each expert's first row is a multiple of the alignment. Ranks must agree on it.
    pub expanded: bool,
    /// In `origins`, token `t` of rank `r` has the number `r * token_stride + t`.
    pub token_stride: usize,
    /// For each token that comes, `[at least that many, 2 + topk]`: its number, its rank, and for each selection
    /// the index of its received weight, or -1. If the rows are expanded, that is also its row. Later calls along the
    /// routing read it, so leave it unchanged.
    pub origins: &'a Buffer<i32>,
    /// The running total of the tokens that come from each rank, `[ranks]`. With a length that divides the number of
    /// ranks, rank `r` counts towards element `r % length`.
    pub source_ends: &'a Buffer<i32>,
    /// The running total of the experts' aligned counts, `[local experts]`. If the rows are expanded, an element
    /// leaves out its own expert's padding, and so is the end of that expert's rows.
    pub expert_ends: &'a Buffer<i32>,
    /// The experts' counts without alignment, `[local experts]`.
    pub expert_rows: &'a Buffer<i32>,
    /// Totals to which those counts are added, `[local experts]`.
    pub statistics: Option<&'a Buffer<i32>>,
}

impl Prefill {
    /// Routes as [`route`](Self::route) does, and also fills `index`, like the first half of the `dispatch` of
    /// DeepEP's `ElasticBuffer`.
    ///
    /// `received` has as many rows as `index.origins`. If the rows are expanded, `received.ids` is empty instead, and
    /// `received.weights` has an element for each row, with zeros as padding. The rows then number the sum of
    /// [`RoutedCounts::expert_rows`](crate::RoutedCounts::expert_rows).
    ///
    /// A token's sum along this routing adds its ranks' rows in the order of their last selections, as DeepEP's does.
    /// Expanded rows are first summed on their rank, in the order of their selections, and rounded to BF16.
    ///
    /// # Errors
    /// Those of [`route`](Self::route), and `Invalid` if a token's or a row's number could exceed 2^31.
    pub fn route_indexed(
        &self,
        stream: &Stream,
        sent: TopK<'_>,
        received: TopK<'_>,
        expert_alignment: usize,
        index: RowIndex<'_>,
        routing: &mut Routing,
    ) -> Result<()> {
        self.launch_route(stream, [sent, received], expert_alignment, Some(index), routing)
    }

    /// Checks the buffers that a `route` writes. Returns the rows' form, and the index as the kernel takes it.
    pub(super) fn check_listing(
        &self,
        received: TopK<'_>,
        alignment: usize,
        index: Option<RowIndex<'_>>,
        none: &Buffer<i32>,
    ) -> Result<(Form, Index)> {
        let (topk, ranks) = (self.shape.topk, self.hosts.ranks());
        let rows = count_rows("recv_topk_idx", received.ids, topk)?;
        let form = match index {
            None => Form::Plain,
            Some(RowIndex { expanded: false, .. }) => Form::Compact,
            Some(_) => Form::Expanded,
        };
        if form == Form::Expanded {
            ensure!(rows == 0, "expanded rows have no recv_topk_idx, so it should be empty");
        } else {
            check_len("recv_topk_weights", received.weights, rows, topk)?;
        }
        if let Some(index) = index {
            let (experts, groups) = (self.local_experts().len(), index.source_ends.len());
            let listed = count_rows("origins", index.origins, 2 + topk)?;
            check_len(
                "origins",
                index.origins,
                if index.expanded { listed } else { rows },
                2 + topk,
            )?;
            ensure!(
                ranks.is_multiple_of(groups),
                "source_ends has {groups} elements, which does not divide the {ranks} ranks"
            );
            check_len("expert_ends", index.expert_ends, 1, experts)?;
            check_len("expert_rows", index.expert_rows, 1, experts)?;
            index
                .statistics
                .map_or(Ok(()), |totals| check_len("statistics", totals, 1, experts))?;
            let numbers = index.token_stride.max(self.shape.max_tokens).saturating_mul(ranks);
            let most = numbers.max(self.max_rows() * topk + experts * alignment);
            ensure!(most < 1 << 31, "the index would count up to {most}; the limit is 2^31");
        }
        let part = |buffer: Option<&Buffer<i32>>| buffer.unwrap_or(none).clone();
        let index = Index {
            token_stride: index.map_or(0, |index| index.token_stride),
            source_ends: part(index.map(|index| index.source_ends)),
            expert_ends: part(index.map(|index| index.expert_ends)),
            expert_rows: part(index.map(|index| index.expert_rows)),
            statistics: part(index.and_then(|index| index.statistics)),
        };
        Ok((form, index))
    }
}
