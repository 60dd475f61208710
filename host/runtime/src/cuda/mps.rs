//! Disconnects from an MPS server while a kernel is in flight. A client that just exits then faults all the others.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(3);

/// Ends this process's kernels, and all that is queued behind them. Its CUDA calls fail from then on.
pub(crate) fn terminate_this_client() {
    let (alive, ended) = mpsc::channel::<()>();
    let terminate = move || -> io::Result<()> {
        let _alive = alive;
        for server in control("get_server_list")?.split_whitespace() {
            control(&format!("terminate_client {server} {}", std::process::id()))?;
        }
        Ok(())
    };
    drop(std::thread::Builder::new().spawn(terminate));
    let _ = ended.recv_timeout(PATIENCE);
}

fn control(command: &str) -> io::Result<String> {
    let mut program = Command::new("nvidia-cuda-mps-control");
    let mut child =
        program.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    writeln!(child.stdin.take().expect("it is piped"), "{command}")?;
    Ok(String::from_utf8_lossy(&child.wait_with_output()?.stdout).into_owned())
}
