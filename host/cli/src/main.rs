//! The `warpwire` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    // SAFETY: no other thread exists yet.
    unsafe { warpwire_cli::main(std::env::args_os()) }.into()
}
