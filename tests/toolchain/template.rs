//! A user's copy of the template builds and runs, and the compiler explains their mistakes.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// A fresh copy of the template. All tests put it in one place, and take turns, so that they share
/// the build of its dependencies.
struct Package {
    folder: PathBuf,
    _turn: File,
}

impl Package {
    fn copy() -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("my kernels");
        fs::create_dir_all(folder.join("src")).unwrap();
        let turn = File::open(&folder).unwrap();
        turn.lock().unwrap();

        let checkout = Path::new(CHECKOUT);
        for file in ["Cargo.toml", "build.rs", "src/lib.rs", "src/main.rs"] {
            let text = fs::read_to_string(checkout.join("examples/template").join(file)).unwrap();
            fs::write(folder.join(file), text.replace("\"../../", &format!("\"{CHECKOUT}/")))
                .unwrap();
        }
        // The checkout's versions, which are already downloaded.
        fs::copy(checkout.join("Cargo.lock"), folder.join("Cargo.lock")).unwrap();
        Self { folder, _turn: turn }
    }

    fn edit(&self, file: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.folder.join(file)).unwrap();
        assert!(text.contains(old), "the template's {file} no longer has `{old}`");
        fs::write(self.folder.join(file), text.replace(old, new)).unwrap();
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.arg(subcommand).current_dir(&self.folder);
        cargo.env("CARGO_TARGET_DIR", self.folder.join("target")).env("CARGO_TERM_COLOR", "never");
        cargo.env("WARPWIRE_DEVICE", "cpu").env_remove("WARPWIRE_ARCH");
        cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
        cargo
    }

    /// Builds and runs the program, checks what it prints, and returns cargo's messages.
    #[track_caller]
    fn run(&self, variables: &[(&str, &str)]) -> String {
        let output = self.cargo("run").envs(variables.iter().copied()).output().unwrap();
        let messages = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(output.status.success(), "{messages}");
        let printed = String::from_utf8(output.stdout).unwrap();
        let mut lines: Vec<_> = printed.lines().collect();
        lines.sort_unstable();
        let line = |rank| {
            format!("rank {rank} of 4 on the CPU emulator: heard from rank {}", (rank + 3) % 4)
        };
        assert_eq!(lines, [0, 1, 2, 3].map(line));
        messages
    }

    /// Whether the program that was last built holds `text`.
    fn holds(&self, text: &str) -> bool {
        String::from_utf8_lossy(&fs::read(self.folder.join("target/debug/my-kernels")).unwrap())
            .contains(text)
    }

    #[track_caller]
    fn assert_rejected(&self, words: &[&str]) {
        // Not `check`, which would go through all the dependencies a second time.
        let output = self.cargo("build").output().unwrap();
        let messages = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success(), "it compiled");
        for words in words {
            assert!(messages.contains(words), "{words:?} is not in: {messages}");
        }
    }
}

#[test]
fn it_runs_and_holds_ptx_for_the_chosen_architecture() {
    let package = Package::copy();
    let messages = package.run(&[]);
    assert!(!messages.contains("warning"), "{messages}");
    assert!(package.holds(".target sm_90") && package.holds(".entry pass_on_"));

    package.run(&[("WARPWIRE_ARCH", "sm_80")]);
    assert!(package.holds(".target sm_80") && package.holds(".entry pass_on_"));
    assert!(!package.holds(".target sm_90"));
}

#[test]
fn without_rust_src_it_warns_with_the_remedy_and_runs_on_the_emulator() {
    let package = Package::copy();
    let (rustc, sysroot) = (package.folder.join("rustc.sh"), package.folder.join("empty sysroot"));
    fs::create_dir_all(&sysroot).unwrap();
    // Cargo asks for the sysroot too, among other things, and must get the real one.
    let script = r#"#!/bin/sh
if [ $# = 2 ] && [ "$1" = --print ] && [ "$2" = sysroot ]; then
    echo "$(dirname "$0")/empty sysroot"
else
    exec "$REAL_RUSTC" "$@"
fi
"#;
    fs::write(&rustc, script).unwrap();
    fs::set_permissions(&rustc, fs::Permissions::from_mode(0o755)).unwrap();

    let real = std::env::var("RUSTC").unwrap_or_else(|_| "rustc".into());
    let variables =
        [("RUSTC", rustc.to_str().unwrap()), ("REAL_RUSTC", &real), ("WARPWIRE_RUST_SRC", "")];
    let messages = package.run(&variables);
    let warning =
        messages.lines().find(|line| line.contains("my-kernels was built without rust-src"));
    let warning = warning.unwrap_or_else(|| panic!("there is no warning in: {messages}"));
    assert!(warning.starts_with("warning") && warning.contains("rustup component add rust-src"));
    assert!(!package.holds(".entry pass_on_"));
}

#[test]
fn a_wrong_launcher_argument_does_not_compile() {
    let package = Package::copy();
    package.edit("src/main.rs", "pass_on(&message, &inbox)", "pass_on(&message, &message)");
    package.assert_rejected(&[
        "cannot be passed for a kernel parameter of type",
        "View<u32>",
        "pass `&Window<T>` for `View<T>`",
    ]);
}

#[test]
fn a_counter_is_not_a_signal() {
    let package = Package::copy();
    let masked = "gin.try_wait_for(block, next, comm.counter(0)?, 1)?";
    package.edit("src/lib.rs", "gin.wait(block, arrived, 1)?", masked);
    package.assert_rejected(&["expected `Signal`, found `Counter`", "src/lib.rs"]);
}
