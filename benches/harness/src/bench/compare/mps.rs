//! Runs CUDA's MPS, without which processes that share a GPU are time-sliced.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::console::complain;

const CONTROL: &str = "nvidia-cuda-mps-control";
const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// The daemon that is running already, or else a private one that ends with this.
pub(super) struct Mps {
    /// The folder of the private one.
    private: Option<TempDir>,
    /// The one GPU that all ranks use, as they have to name it.
    gpu: String,
}

impl Mps {
    pub(super) fn start() -> Result<Self> {
        let visible = std::env::var(VISIBLE).unwrap_or_else(|_| "0".to_owned());
        let gpu = visible.split(',').next().unwrap_or_default().to_owned();
        let running = Self { private: None, gpu };
        if running.tell("get_server_list")? {
            return Ok(running);
        }
        // Clients number the GPUs that their daemon sees.
        let private = Self { private: Some(tempfile::tempdir()?), gpu: "0".to_owned() };
        let status = private.control().env(VISIBLE, &running.gpu).arg("-d").status()?;
        ensure!(status.success(), "{CONTROL} -d failed ({status})");
        Ok(private)
    }

    /// Makes `command` a client.
    pub(super) fn serve<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        if let Some(folder) = &self.private {
            command.env("CUDA_MPS_PIPE_DIRECTORY", folder.path());
            command.env("CUDA_MPS_LOG_DIRECTORY", folder.path());
        }
        // The command asks for many queues for ranks that are threads. Processes would run out.
        command.env(VISIBLE, &self.gpu).env_remove("CUDA_DEVICE_MAX_CONNECTIONS")
    }

    fn control(&self) -> Command {
        let mut command = Command::new(CONTROL);
        self.serve(&mut command).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    /// Whether a daemon took `order`.
    fn tell(&self, order: &str) -> Result<bool> {
        let child = self.control().stdin(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {CONTROL}"))?;
        // Without a daemon it may exit before it reads.
        let _ = child.stdin.take().map(|mut stdin| writeln!(stdin, "{order}"));
        Ok(child.wait()?.success())
    }
}

impl Drop for Mps {
    fn drop(&mut self) {
        if self.private.is_some() && !self.tell("quit").unwrap_or(false) {
            complain("the MPS daemon that this command started did not quit");
        }
    }
}
