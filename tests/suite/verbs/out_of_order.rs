//! Queue pairs whose writes land in any order.

use warpwire::{Builder, Requirements};
use warpwire_runtime::layer::whereabouts;

use super::{Exchange, job, staged_if};

const LARGE: usize = 300_001;

#[test]
fn signals_still_follow_their_puts() {
    for (staged, len) in [(false, 999), (false, LARGE), (true, 20_001)] {
        job(3, "out-of-order,reorder", staged_if(staged), |rank, _| {
            assert!(whereabouts(rank).out_of_order);
            Exchange::new(rank, 6, len, Requirements::new())?.check()
        });
    }
}

#[test]
fn a_large_put_is_spread_over_the_pairs_of_both_ports() {
    let spread = |job: Builder| job.set("WARPWIRE_PORTS", 2).set("WARPWIRE_QUEUE_PAIRS", 4);
    job(2, "ports=2,out-of-order,reorder", spread, |rank, nics| {
        let (exchange, before) =
            (Exchange::new(rank, 3, 4 * LARGE, Requirements::new())?, nics[1].requests());
        exchange.check()?;
        assert_eq!(
            nics[1].requests() - before,
            3 * 2 * 2,
            "each put is a write and a read on two pairs there"
        );
        Ok(())
    });
}

#[test]
fn pairs_keep_order_where_the_nic_the_switch_or_the_user_wants_that() {
    for (options, setting) in
        [("reorder", "auto"), ("out-of-order,drop-out-of-order", "auto"), ("out-of-order", "off")]
    {
        job(
            2,
            options,
            |job| job.set("WARPWIRE_OUT_OF_ORDER", setting),
            |rank, _| {
                assert!(!whereabouts(rank).out_of_order, "{options}");
                Exchange::new(rank, 2, 9001, Requirements::new())?.check()
            },
        );
    }
}
