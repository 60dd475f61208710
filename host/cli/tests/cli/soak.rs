//! `warpwire bench soak`. That each of its checks can fail is tested beside it.

use crate::process::{Folder, run};

#[test]
fn every_route_is_soaked_and_a_seed_repeats_one_of_them() {
    let folder = Folder::new();
    let report = folder.run("bench soak --ranks 2 --iters 1 --seed 5 --json").json();
    let run_of = |route: &str| {
        let runs = report["runs"].as_array().unwrap();
        runs.iter().find(|run| run["route"] == route).unwrap_or_else(|| panic!("no {route}"))
    };
    for route in ["direct", "tcp", "verbs-soft", "gdaki-soft"] {
        let [steps, moved, checked] = ["steps", "moved_bytes", "checked_bytes"]
            .map(|key| run_of(route)[key].as_u64().unwrap());
        assert!(steps == 38 && moved > 0 && checked > 0, "{report}");
        assert!(run_of(route)["at_end"]["threads"].as_u64().unwrap() > 2, "{report}");
    }
    for route in ["verbs", "gdaki"] {
        assert!(report["absent"][route].is_string() || run_of(route)["steps"] == 38, "{report}");
    }

    let again =
        folder.run("run -n 2 -- $BIN bench soak --net tcp --iters 1 --seed 5 --json").json();
    assert_eq!(again["runs"].as_array().unwrap().len(), 1);
    for key in ["route", "operations", "moved_bytes", "checked_bytes"] {
        assert_eq!(again["runs"][0][key], run_of("tcp")[key]);
    }
}

#[test]
fn a_failure_names_the_route_the_seed_and_the_step() {
    let folder = Folder::new();
    let mut command = folder.command("bench soak --ranks 2 --net gdaki-soft --seed 7");
    run(command.env("WARPWIRE_SOFTNIC", "fail=0x13@300"))
        .fails(&["gdaki-soft failed, with --seed 7: step ", "syndrome"]);
    folder.run("bench soak --ranks 1 --net tcp").fails(&["at least 2 ranks"]);
    folder.run("bench soak --seconds 0").fails(&["--seconds"]);
}
