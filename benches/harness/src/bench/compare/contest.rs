//! What is compared, and how the ranks are arranged for it.

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Contest {
    /// Puts and a barrier between 2 ranks, against NVSHMEM
    Direct,
    /// A barrier and collectives among 8 ranks, against NVSHMEM
    DirectCollectives,
    /// Puts between 2 ranks on loopback, against NCCL's send and receive
    Tcp,
    /// Collectives among 4 ranks on loopback, against NCCL
    TcpCollectives,
    /// An all-reduce among 8 ranks as 2 hosts on loopback, against our flat algorithm
    Hosts,
    /// Collectives among 8 ranks with 4 SMs each, against nothing
    FewSms,
    /// The ring from a kernel to the proxy, against that of NCCL's GIN
    Ring,
}

/// One kind of row.
pub(super) struct Work {
    pub(super) row: &'static str,
    /// The row that says what the hardware allows, and what the plots call it.
    pub(super) floor: Option<(&'static str, &'static str)>,
    /// If it is plotted against its size: the end of the file's name, and the title.
    pub(super) plot: Option<(&'static str, &'static str)>,
}

pub(super) struct ContestPlan {
    pub(super) ranks: usize,
    pub(super) link: Link,
    /// The arguments of `warpwire bench`.
    pub(super) ours: &'static str,
    pub(super) theirs: Opponent,
    pub(super) works: &'static [Work],
}

#[derive(Clone, Copy)]
pub(super) enum Opponent {
    /// A harness and its arguments.
    Harness(&'static str),
    /// Our own rows of this name, and what the table calls them.
    Ourselves(&'static str, &'static str),
    Nobody,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Link {
    Direct,
    Loopback,
    /// A consumer takes the descriptors and sends nothing.
    Nothing,
}

const FLAG: Option<(&str, &str)> = Some(("flag_round_trip", "a bare flag each way"));
const COPY: Option<(&str, &str)> = Some(("copy", "cuMemcpy"));
const BARRIER: Work = Work { floor: Some(("flag_one_way", "a bare flag")), ..bare("barrier") };
const ROUND_TRIP: Option<(&str, &str)> = Some(("latency", "Put with signal, round trip"));

const fn bare(row: &'static str) -> Work {
    Work { row, floor: None, plot: None }
}

const DIRECT: ContestPlan = ContestPlan {
    ranks: 2,
    link: Link::Direct,
    ours: "latency bandwidth barrier floors",
    theirs: Opponent::Harness("nvshmem 2 latency bandwidth barrier"),
    works: &[
        Work { row: "round_trip", floor: FLAG, plot: ROUND_TRIP },
        Work { row: "put", floor: COPY, plot: None },
        Work { row: "put_pieces", floor: COPY, plot: Some(("bandwidth", "Puts from 24 blocks")) },
        BARRIER,
    ],
};

const DIRECT_COLLECTIVES: ContestPlan = ContestPlan {
    ranks: 8,
    link: Link::Direct,
    ours: "barrier collectives floors --iters 5",
    theirs: Opponent::Harness("nvshmem 8 barrier collectives"),
    works: &[BARRIER, bare("all_reduce"), bare("all_to_all")],
};

const TCP: ContestPlan = ContestPlan {
    ranks: 2,
    link: Link::Loopback,
    ours: "latency bandwidth floors --iters 5 --hosts 2 --net tcp",
    theirs: Opponent::Harness("sockets"),
    works: &[
        Work {
            row: "round_trip",
            floor: Some(("socket_round_trip", "one socket, CPU to CPU")),
            plot: ROUND_TRIP,
        },
        Work {
            row: "put",
            floor: Some(("host_copy", "a copy to host memory")),
            plot: Some(("bandwidth", "Puts from one block")),
        },
    ],
};

const TCP_COLLECTIVES: ContestPlan = ContestPlan {
    ranks: 4,
    link: Link::Loopback,
    ours: "collectives --iters 3 --hosts 4 --net tcp",
    theirs: Opponent::Harness("collectives 4"),
    works: &[bare("all_reduce"), bare("all_to_all")],
};

const HOSTS: ContestPlan = ContestPlan {
    ranks: 8,
    link: Link::Loopback,
    ours: "collectives --iters 1 --hosts 2 --net tcp",
    theirs: Opponent::Ourselves("flat_all_reduce", "our flat algorithm"),
    works: &[bare("all_reduce")],
};

const FEW_SMS: ContestPlan = ContestPlan {
    ranks: 8,
    link: Link::Direct,
    ours: "collectives --iters 5 --sms 4",
    theirs: Opponent::Nobody,
    works: &[bare("all_reduce"), bare("all_to_all")],
};

const RING: ContestPlan = ContestPlan {
    ranks: 1,
    link: Link::Nothing,
    ours: "ring",
    theirs: Opponent::Harness("ring"),
    works: &[
        Work {
            floor: Some(("word_round_trip", "a bare word each way")),
            ..bare("ring_round_trip")
        },
        bare("ring_rate"),
    ],
};

impl Contest {
    pub(super) fn plan(self) -> &'static ContestPlan {
        match self {
            Self::Direct => &DIRECT,
            Self::DirectCollectives => &DIRECT_COLLECTIVES,
            Self::Tcp => &TCP,
            Self::TcpCollectives => &TCP_COLLECTIVES,
            Self::Hosts => &HOSTS,
            Self::FewSms => &FEW_SMS,
            Self::Ring => &RING,
        }
    }
}

impl ContestPlan {
    /// The peer's harness, and all the words that run it.
    pub(super) fn harness(&self) -> Option<(&'static str, &'static str)> {
        let Opponent::Harness(words) = self.theirs else { return None };
        Some((words.split(' ').next()?, words))
    }

    /// The percentage of the GPU that MPS gives each rank. NVSHMEM needs such a limit, so both sides
    /// get it there.
    pub(super) fn share(&self) -> usize {
        if self.link == Link::Direct { 100 / self.ranks } else { 100 }
    }

    /// How both sides' ranks are arranged on a GPU.
    pub(super) fn arrangement(&self) -> String {
        let ranks = self.ranks;
        match self.link {
            Link::Direct => {
                format!("{ranks} processes under MPS, {}% of one GPU each", self.share())
            }
            Link::Loopback => format!("{ranks} processes under MPS, one GPU, TCP on loopback"),
            Link::Nothing => "1 process, a proxy that sends nothing".to_owned(),
        }
    }
}
