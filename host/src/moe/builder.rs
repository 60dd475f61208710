//! Sizing and setting up a `Moe`.

use std::time::Duration;

use warpwire_bootstrap::ensure;
use warpwire_kernels::moe::BANKS;
use warpwire_runtime::layer;
use warpwire_runtime::stream::Sequence;

use super::buffers::Exchange;
use crate::placement::Placement;
use crate::{Communicator, Moe, MoeFormat, MoeShape, Requirements, Result, Route};

/// The most clients that an agent has in an exchange that is hierarchical by default. Each costs up to a window's
/// memory, and the more hosts there are, the fewer of a token's experts share one.
const MOST_CLIENTS: usize = 3;

/// Sets the options of a [`Moe`], as the arguments of DeepEP's `Buffer` do.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct MoeBuilder {
    sms: Option<usize>,
    masking: bool,
    hierarchical: Option<bool>,
    requirements: Requirements,
}

impl MoeBuilder {
    /// Sets the most SMs that a call uses. The default is the rank's whole share of its GPU.
    pub fn sms(self, sms: usize) -> Self {
        Self { sms: Some(sms), ..self }
    }

    /// Sets how long each wait in a kernel may take. The default is the communicator's timeout.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { requirements: self.requirements.timeout(timeout), ..self }
    }

    /// Lets calls go on without a rank that has failed or misses a deadline; see [`Moe::masked`].
    /// The window is then larger, because no two ranks may write to one place in it.
    pub fn masking(self, masking: bool) -> Self {
        Self { masking, ..self }
    }

    /// Says whether a token crosses the network once to each host, with one sum coming back from each. Ranks must
    /// then receive their calls in the same order, a combine's bits follow the hosts, and the `Moe` takes a second
    /// window. It cannot be combined with masking.
    ///
    /// The default is `WARPWIRE_MOE_DECODE`. Without masking, that chooses it over TCP or a plugin if each host has
    /// several ranks and none acts for more than three others, as on up to four equal hosts.
    pub fn hierarchical(self, hierarchical: bool) -> Self {
        Self { hierarchical: Some(hierarchical), ..self }
    }

    /// Returns how many bytes the window needs on each of `ranks` ranks for calls of `shape`, in any format, like
    /// DeepEP's `get_low_latency_rdma_size_hint`.
    ///
    /// # Errors
    /// `Invalid` if `shape` is past the limits of [`MoeShape`], or `ranks` is 0 or over
    /// [`MAX_RANKS`](crate::MAX_RANKS).
    pub fn window_bytes(&self, shape: MoeShape, ranks: usize) -> Result<usize> {
        // A padded FP8 message is never longer than a BF16 one, and no size depends on the number of blocks.
        let layout = shape.layout([ranks, 1], MoeFormat::Bf16, self.masking)?;
        Ok(Exchange::bytes(ranks, layout.region_bytes))
    }

    /// Allocates a window of `bytes` on each rank and returns the [`Moe`], which serves every shape that fits.
    /// Every rank must call it. It is like making DeepEP's `Buffer` with `low_latency_mode`.
    ///
    /// # Errors
    /// - `Invalid` if `bytes` is too few for any call, if `sms` is 0, or if masking and `hierarchical` are both on.
    /// - `Mismatch` if the ranks differ in `bytes`, `masking` or `hierarchical`.
    /// - Those of [`Communicator::devcomm`] and [`Communicator::window`], such as `System` if memory runs out,
    ///   `Timeout` if a rank does not call, and `PeerFailed` if the call fails on another rank.
    pub fn build(self, comm: &Communicator, bytes: usize) -> Result<Moe> {
        let mut call = layer::begin(comm, "Moe::new");
        call.expect("size in bytes", bytes).expect("masking", self.masking);
        call.expect("hierarchical", format_args!("{:?}", self.hierarchical));
        let offer = self.offer(comm, bytes).map(|blocks| (blocks, layer::first_direct_rank(comm)));
        let (shares, firsts): (Vec<usize>, Vec<usize>) = call.gather(offer)?.into_iter().unzip();
        drop(call);

        // Every block signals its mapped peers, so all ranks use as many as the smallest share allows.
        let (blocks, placement) =
            (shares.into_iter().fold(usize::MAX, usize::min), Placement::new(firsts));
        let placement = self.is_hierarchical(comm, &placement)?.then_some(&placement);
        let signals = BANKS + comm.size() * if placement.is_some() { 3 } else { 1 };
        let devcomm = comm.devcomm(self.requirements.signals(signals))?;
        let parts = Exchange::new(comm, bytes, blocks, self.masking, placement)
            .and_then(|exchange| Ok((exchange, comm.buffer_from(&[1])?)));
        let (exchange, one) = layer::begin(comm, "Moe::new").all_ok(parts)?;
        comm.load_kernels(match placement {
            Some(_) => &["warpwire_kernels::moe::hierarchical"],
            None => &["warpwire_kernels::moe::dispatch", "warpwire_kernels::moe::combine"],
        })?;
        Ok(Moe { devcomm, exchange, sequence: Sequence::new(comm), blocks, one })
    }

    /// Checks the options, and says how many blocks this rank can run.
    fn offer(&self, comm: &Communicator, bytes: usize) -> Result<usize> {
        let smallest = MoeShape { experts: 1, hidden: 1, topk: 1, max_tokens: 1 };
        let (least, sms) =
            (self.window_bytes(smallest, comm.size())?, self.sms.unwrap_or(usize::MAX));
        ensure!(bytes >= least, "a window of {bytes} bytes fits no call; the least is {least}");
        ensure!(sms > 0, "an exchange needs at least one SM");
        ensure!(
            !(self.masking && self.hierarchical == Some(true)),
            "a hierarchical exchange cannot mask ranks, since they carry each other's rows"
        );
        Ok(comm.sms().min(sms))
    }

    fn is_hierarchical(&self, comm: &Communicator, placement: &Placement) -> Result<bool> {
        let streams =
            |peer| matches!(comm.route(peer), Some(Route::Tcp | Route::Shm | Route::Plugin));
        let pays = (0..comm.size()).any(streams)
            && placement.narrowest > 1
            && placement.clients - 1 <= MOST_CLIENTS;
        let wanted = self.hierarchical.or(layer::hierarchical_decode(comm)?).unwrap_or(pays);
        Ok(wanted && !self.masking && placement.count() > 1)
    }
}
