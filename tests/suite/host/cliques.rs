//! Direct teams that span hosts, by fabric handles. The emulator pretends the cliques.

use warpwire::{Builder, Communicator, Result, Route};

use super::{Root, on_threads};
use crate::common::{Rank, Setup};
use crate::script::check_transfers_work;

/// Runs `body` on three hosts of two ranks, which are in these `cliques`. Gives each host's first rank's direct peers.
fn teams(
    cliques: [&str; 3],
    configure: impl Fn(Builder) -> Builder + Sync,
    body: impl Fn(&Rank) -> Result<()> + Sync,
) -> Vec<Vec<usize>> {
    let (setup, root) = (Setup::emulated(), Root::reserve());
    let _admission = setup.admit();
    let teams = on_threads(6, |me| -> Result<_> {
        let builder =
            configure(setup.builder.clone().hosts(3).set("WARPWIRE_CLIQUE", cliques[me / 2]));
        let comm: Communicator = builder.join(&root.job(me, 6))?;
        body(&Rank::new(&comm)?)?;
        comm.barrier()?;
        Ok(Vec::from_iter((0..6).filter(|&peer| comm.route(peer) == Some(Route::Direct))))
    });
    teams.into_iter().step_by(2).map(Result::unwrap).collect()
}

#[test]
fn a_direct_team_spans_as_much_as_it_may() {
    let with = |reach: &'static str, cliques| {
        teams(cliques, |job| job.set("WARPWIRE_NVLINK", reach), check_transfers_work)
    };
    let (two_cliques, all) = (["1:0", "1:5", "1:0"], Vec::from_iter(0..6));
    assert_eq!(with("host", two_cliques), [[0, 1], [2, 3], [4, 5]]);
    assert_eq!(with("clique", two_cliques), [&[0, 1, 4, 5][..], &[2, 3], &[0, 1, 4, 5]]);
    assert_eq!(with("domain", two_cliques), [&all[..]; 3]);
    assert_eq!(with("domain", ["1:0", "1:5", "2:0"]), [&all[..4], &all[..4], &all[4..]]);
}

#[test]
fn windows_across_hosts_are_suspended_and_carry_moe() {
    teams(
        ["1:0", "1:0", "2:0"],
        |job| job,
        |rank| {
            let window = rank.window::<u32>("kept", 1000)?;
            rank.stream.write(&window.local(), &[rank.rank() as u32; 1000])?;
            window.suspend()?;
            window.resume()?;
            let (rma, seen) = (warpwire::Rma::new(rank)?, rank.buffer::<u32>(1000)?);
            let other = (rank.rank() + 2) % 6;
            rma.get(&rank.stream, other, &seen, &window)?;
            assert_eq!(rank.read(&seen)?, [other as u32; 1000]);
            crate::moe::check_a_small_layer(rank)
        },
    );
}

#[test]
fn multimem_stays_within_a_clique() {
    for (reach, has_it) in [("clique", true), ("domain", false)] {
        teams(
            ["1:0", "1:0", "1:1"],
            |job| job.set("WARPWIRE_NVLINK", reach),
            |rank| {
                assert_eq!(rank.window::<u8>("spread", 100)?.multimem()?, has_it);
                Ok(())
            },
        );
    }
}
