//! Kernels are loaded when they are set up, and never behind one that waits.

use warpwire::{Collectives, ErrorKind, Grid, ReduceOp, Requirements};
use warpwire_suite::signals::{self, until};

use crate::common::{Setup, assert_error, start_waiting};

#[test]
fn a_path_that_names_no_kernel_is_refused_on_every_rank() {
    Setup::mapped().run(2, |rank| {
        rank.load_kernels(&["warpwire_suite::signals", "warpwire_suite::barriers::meet"])?;
        let path = ["warpwire_suite::signal", "warpwire_suite"][rank.rank()];
        let kind = [ErrorKind::Invalid, ErrorKind::PeerFailed][rank.rank()];
        assert_error(rank.load_kernels(&[path]), kind, &["no kernel in `warpwire_suite::signal`"]);
        Ok(())
    });
}

#[test]
fn collectives_can_be_set_up_while_a_kernel_waits() {
    Setup::mapped().run(1, |rank| {
        let (devcomm, other) = (rank.devcomm(Requirements::new().signals(1))?, rank.stream()?);
        let data = rank.buffer_from(&[3_u32])?;
        start_waiting(rank, &devcomm, [1, 32], until::SIGNAL_0)?;
        let all = Collectives::builder().sms(1).build(rank)?;
        devcomm.launch(&other, Grid::new(1, 32), signals::add(0, 0, 1))?;
        all.all_reduce(&rank.stream, &data, &data, ReduceOp::Sum)?;
        assert_eq!(rank.read(&data)?, [3]);
        Ok(())
    });
}

#[test]
fn a_setting_gives_any_device_the_shared_memory_of_a_smaller_one() {
    Setup::mapped().with(|job| job.set("WARPWIRE_SHARED_BYTES", 64 << 10)).run(1, |rank| {
        let (devcomm, call) = (rank.devcomm(Requirements::new().signals(1))?, signals::wait(0, 0));
        let most = devcomm.max_shared_bytes(&call)?;
        assert!((60 << 10..64 << 10).contains(&most), "{most}");
        let launch =
            |bytes| devcomm.launch(&rank.stream, Grid::new(1, 32).shared_bytes(bytes), &call);
        assert_error(launch(most + 1), ErrorKind::Invalid, &[&format!("can have {most} bytes")]);
        launch(most)?;
        rank.stream.synchronize()
    });
}
