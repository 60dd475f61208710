//! A user's copy of the template builds and runs, and the compiler explains their mistakes.
//! `scripts/release-check` also builds one from nothing, and for sm_80 alone.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use crate::checkout::CHECKOUT;

/// Denies having rust-src. Cargo asks for the sysroot too, among other things, and gets the real one.
/// It comes first on `PATH`, since a change of `RUSTC` makes cargo rebuild the dependencies that the checkout shares.
const RUSTC: &str = r#"#!/bin/sh
if [ "$*" = "--print sysroot" ]; then
    echo "$(dirname "$0")/empty sysroot"
else
    PATH=${PATH#*:}
    exec "$REAL_RUSTC" "$@"
fi
"#;

/// A fresh copy of the template. All tests put it in one place, and take turns. It builds in the
/// checkout's target folder, where most of its dependencies and the GPU's `core` already are.
struct Package {
    folder: PathBuf,
    /// Without it a build skips the GPU, and is quick.
    rust_src: bool,
    _turn: File,
}

impl Package {
    fn copy() -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("my kernels");
        for inside in ["src", "empty sysroot/lib/rustlib"] {
            fs::create_dir_all(folder.join(inside)).unwrap();
        }
        let turn = File::open(&folder).unwrap();
        turn.lock().unwrap();

        let read = |file: &str| fs::read_to_string(Path::new(CHECKOUT).join(file)).unwrap();
        let write = |file: &str, text: &str| fs::write(folder.join(file), text).unwrap();
        for file in ["build.rs", "src/lib.rs", "src/main.rs"] {
            write(file, &read(&format!("examples/template/{file}")));
        }
        // The checkout's versions and profile, so that other people's crates need no second build.
        let workspace = read("Cargo.toml");
        let profile = &workspace[workspace.find("[profile.dev]").unwrap()..];
        let ours =
            ["my-kernels", "warpwire", "warpwire-kernels", "warpwire-proxy", "warpwire-runtime"]
                .map(|name| {
                    format!("[profile.dev.package.{name}]\nopt-level = 0\ndebug = false\n")
                });
        let manifest = read("examples/template/Cargo.toml");
        let manifest = manifest.replace("\"../../", &format!("\"{CHECKOUT}/"));
        write("Cargo.toml", &[&manifest, profile, &ours.concat()].concat());
        write("Cargo.lock", &read("Cargo.lock"));
        write("rustc", RUSTC);
        fs::set_permissions(folder.join("rustc"), fs::Permissions::from_mode(0o755)).unwrap();
        Self { folder, rust_src: false, _turn: turn }
    }

    fn edit(&self, file: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.folder.join(file)).unwrap();
        assert!(text.contains(old), "the template's {file} no longer has `{old}`");
        fs::write(self.folder.join(file), text.replace(old, new)).unwrap();
    }

    fn target(&self) -> &Path {
        self.folder.ancestors().nth(2).unwrap()
    }

    fn cargo(&self, subcommand: &str) -> Output {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.arg(subcommand).current_dir(&self.folder);
        cargo.env("CARGO_TARGET_DIR", self.target()).env("CARGO_TERM_COLOR", "never");
        cargo.env("WARPWIRE_DEVICE", "cpu").env_remove("WARPWIRE_ARCH");
        if !self.rust_src {
            let real = std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
            let path = format!("{}:{}", self.folder.display(), std::env::var("PATH").unwrap());
            cargo.env("PATH", path).env_remove("RUSTC").env("REAL_RUSTC", real);
            cargo.env("WARPWIRE_RUST_SRC", "");
        }
        cargo.output().unwrap()
    }

    /// Builds and runs the program, checks what it prints, and returns cargo's messages.
    #[track_caller]
    fn run(&self) -> String {
        let output = self.cargo("run");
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
        String::from_utf8_lossy(&fs::read(self.target().join("debug/my-kernels")).unwrap())
            .contains(text)
    }

    #[track_caller]
    fn assert_rejected(&self, words: &[&str]) -> String {
        // Not `check`, which would go through all the dependencies a second time.
        let output = self.cargo("build");
        let messages = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success(), "it compiled");
        for words in words {
            assert!(messages.contains(words), "{words:?} is not in: {messages}");
        }
        messages.into()
    }
}

#[test]
fn it_runs_without_rust_src_and_holds_ptx_once_that_is_there() {
    let mut package = Package::copy();
    let messages = package.run();
    let warning =
        messages.lines().find(|line| line.contains("my-kernels was built without rust-src"));
    let warning = warning.unwrap_or_else(|| panic!("there is no warning in: {messages}"));
    assert!(warning.starts_with("warning") && warning.contains("rustup component add rust-src"));
    assert!(!package.holds(".entry pass_on_"));

    package.rust_src = true;
    let messages = package.run();
    assert!(!messages.contains("warning"), "{messages}");
    assert!(package.holds(".target sm_80") && package.holds(".target sm_90"));
    assert!(package.holds(".entry pass_on_"));
}

#[test]
fn a_struct_parameter_needs_a_fixed_layout_and_named_fields() {
    let package = Package::copy();
    let structs = "#[derive(Param)] pub struct Loose { a: u8 }
        #[derive(Param)] #[repr(C)] pub struct Unnamed(u8);
        /// Puts";
    package.edit("src/lib.rs", "/// Puts", structs);
    package.assert_rejected(&["needs `#[repr(C)]`", "a struct with named fields"]);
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
fn a_counter_is_not_a_signal_and_only_the_hosts_compiler_says_so() {
    let mut package = Package::copy();
    package.rust_src = true;
    let masked = "gin.try_wait_for(block, next, comm.counter(0)?, 1)?";
    package.edit("src/lib.rs", "gin.wait(block, arrived, 1)?", masked);
    let messages = package.assert_rejected(&[
        "error[E0308]",
        "expected `Signal`, found `Counter`",
        "--> src/lib.rs",
    ]);
    assert!(!messages.contains("build script") && !messages.contains("for the GPU"), "{messages}");
}

#[test]
fn a_check_builds_nothing_for_the_gpu_and_the_next_build_does() {
    let mut package = Package::copy();
    package.rust_src = true;
    package.edit(
        "src/lib.rs",
        "/// Puts",
        "#[cfg(not(unix))] compile_error!(\"not here\");\n/// Puts",
    );
    let checked = package.cargo("check");
    assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));
    package.assert_rejected(&["the crate does not compile for the GPU", "not here"]);
}

#[test]
fn a_frame_past_cudas_limit_does_not_compile() {
    let mut package = Package::copy();
    package.rust_src = true;
    let kernel = "#[kernel] pub fn hoard(_: Block, _: DevComm, cells: Span<u32>) -> Result<()> {
            let mut all = [0; 1 << 18];
            all[cells.load(0) as usize] = 1;
            cells.store(0, all[cells.load(1) as usize]);
            Ok(())
        }
        /// Puts";
    package.edit("src/lib.rs", "/// Puts", kernel);
    package.assert_rejected(&["kernel `hoard` needs", "CUDA allows 524288"]);
}

#[test]
fn a_kernel_that_the_gpus_build_does_not_have_does_not_compile() {
    let kernel = "#[warpwire_device::kernel] fn stray(_: warpwire_device::Block, _: warpwire_device::DevComm)
        -> warpwire_device::Result<()> { Ok(()) }\n";
    let package = Package::copy();
    package.edit("src/main.rs", "fn main", &format!("{kernel}fn main"));
    package
        .assert_rejected(&["only a package's library is compiled for the GPU", "--> src/main.rs"]);
    drop(package);

    let mut package = Package::copy();
    package.rust_src = true;
    package.edit("src/lib.rs", "/// Puts", &format!("#[cfg(debug_assertions)] {kernel}/// Puts"));
    package
        .assert_rejected(&["only a package's library is compiled for the GPU", "--> src/lib.rs"]);
}

#[test]
fn a_generic_kernel_has_only_the_instances_that_it_lists() {
    let package = Package::copy();
    let kernel = |options| {
        format!(
            "#[kernel{options}] pub fn idle<const N: usize>(_: Block, _: DevComm) -> Result<()> {{ Ok(()) }}\n/// Puts"
        )
    };
    package.edit("src/lib.rs", "/// Puts", &kernel(""));
    package.assert_rejected(&["a generic kernel lists its instances"]);
    package.edit("src/lib.rs", &kernel(""), &kernel("(max_threads = N, instances(<64>, <33>))"));
    package.assert_rejected(&["max_threads is a multiple of 32"]);
    package.edit("src/lib.rs", "<33>", "<32>");
    package.edit("src/main.rs", "pass_on(&message, &inbox)", "my_kernels::idle::<96>()");
    package.assert_rejected(&["kernel `idle` has no instance with these generic arguments"]);
}

#[test]
fn parameters_that_the_gpu_lays_out_differently_do_not_compile() {
    let mut package = Package::copy();
    package.rust_src = true;
    let kernel = "#[derive(Clone, Copy, Param)] #[repr(C)]
        pub struct Inner { #[cfg(debug_assertions)] pub checks: u32, pub len: u32, pub to: Span<u8> }
        #[derive(Clone, Copy, Param)] #[repr(C)] pub struct Outer { pub inner: Inner }
        #[kernel] pub fn skewed(_: Block, _: DevComm, _outer: Outer) -> Result<()> { Ok(()) }
        /// Puts";
    package.edit("src/lib.rs", "/// Puts", kernel);
    package.assert_rejected(&["the parameters of kernel `skewed` are laid out differently"]);
}

#[test]
fn an_unsafe_kernel_has_an_unsafe_launcher() {
    let package = Package::copy();
    package.edit("src/lib.rs", "pub fn pass_on", "pub unsafe fn pass_on");
    package.assert_rejected(&["call to unsafe function", "pass_on", "src/main.rs"]);
}
