//! Running the binary in a folder of its own.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

const SAMPLE: &[u8] = include_bytes!("../../../../examples/data/granite-layer12.safetensors");

/// Only a hang takes this long.
const HANG: Duration = Duration::from_secs(180);

pub(crate) fn binary() -> PathBuf {
    let named = std::env::var_os("WARPWIRE_TEST_BIN");
    fs::canonicalize(named.unwrap_or(env!("CARGO_BIN_EXE_warpwire").into())).expect("the binary")
}

/// A test's working directory, which starts with the sample in the file `sample`.
pub(crate) struct Folder {
    directory: TempDir,
    /// Jobs that run at once would compete for the SMs on which their waiting blocks count.
    _turn: Option<MutexGuard<'static, ()>>,
}

impl Folder {
    pub(crate) fn new() -> Self {
        static DEVICE: Mutex<()> = Mutex::new(());
        let turn = DEVICE.lock().unwrap_or_else(PoisonError::into_inner);
        Self { _turn: Some(turn), ..Self::without_device() }
    }

    /// For a test that runs no kernel, and so waits for no other.
    pub(crate) fn without_device() -> Self {
        let folder = Self { directory: tempfile::tempdir().unwrap(), _turn: None };
        folder.write("sample", SAMPLE);
        folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.directory.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// `warpwire` with these words. Scripts find the binary in `$BIN`, and so does the word `$BIN`. As in a
    /// shell, the first words can set variables.
    pub(crate) fn command(&self, words: &str) -> Command {
        let word = |word| if word == "$BIN" { binary() } else { PathBuf::from(word) };
        let mut command = Command::new(binary());
        let words = words.split_whitespace();
        command.envs(words.clone().map_while(|word| word.split_once('=')));
        command
            .args(words.skip_while(|word| word.contains('=')).map(word))
            .current_dir(self.directory.path());
        command.env("BIN", binary()).env("RUST_BACKTRACE", "1").stdin(Stdio::null());
        command
    }

    /// A shell script as each rank of `warpwire run`.
    pub(crate) fn script(&self, ranks: usize, script: &str) -> Command {
        let mut command = self.command(&format!("run -n {ranks} -- sh -c"));
        command.arg(script);
        command
    }

    pub(crate) fn run(&self, words: &str) -> Outcome {
        run(&mut self.command(words))
    }
}

pub(crate) fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}

/// Waits for `ready` to give something.
pub(crate) fn eventually<T>(what: &str, mut ready: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(began.elapsed() < HANG, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub(crate) struct Running {
    pub(crate) child: Child,
    command: String,
    streams: [File; 2],
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        Self::start_with(command, |file| file.into())
    }

    /// `stdout` is given the file that is read back, and can put something else in its place.
    pub(crate) fn start_with(command: &mut Command, stdout: impl FnOnce(File) -> Stdio) -> Self {
        let streams = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let [out, err] = streams.each_ref().map(|file| file.try_clone().unwrap());
        let child = command.stdout(stdout(out)).stderr(err).spawn().unwrap();
        Self { child, command: format!("{:?}", Vec::from_iter(command.get_args())), streams }
    }

    pub(crate) fn finish(mut self) -> Outcome {
        let status = eventually(&self.command, || self.child.try_wait().unwrap());
        let [stdout, stderr] = self.streams.each_mut().map(|file| {
            let mut text = String::new();
            file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
            text
        });
        let outcome = Outcome { command: self.command.clone(), status, stdout, stderr };
        for sign in ["panicked", "backtrace", "memory allocation of"] {
            assert!(!outcome.stderr.contains(sign), "{outcome}");
        }
        outcome
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub(crate) struct Outcome {
    command: String,
    pub(crate) status: ExitStatus,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Outcome {
    #[track_caller]
    pub(crate) fn succeeds(&self, printing: &[&str]) -> &Self {
        assert!(self.status.success(), "{self}");
        for text in printing {
            assert!(self.stdout.contains(text), "no `{text}` from {self}");
        }
        self
    }

    /// All of stdout, which must be one document.
    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.succeeds(&[]).stdout)
            .unwrap_or_else(|why| panic!("{why}: {self}"))
    }

    /// It exited by itself, with no report, and with a message that has all of `causes`.
    #[track_caller]
    pub(crate) fn fails(&self, causes: &[&str]) -> &Self {
        assert!(matches!(self.status.code(), Some(1..)) && self.stdout.is_empty(), "{self}");
        for cause in causes.iter().chain(&["warpwire: "]) {
            assert!(self.stderr.contains(cause), "no `{cause}` from {self}");
        }
        self
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { command, status, stdout, stderr } = self;
        write!(f, "{command} ({status})\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}

/// The report names a device, and it is the one that was asked for.
#[track_caller]
pub(crate) fn assert_setup(report: &Value, ranks: usize, ranks_as: &str) {
    let device = match std::env::var("WARPWIRE_DEVICE").as_deref() {
        Ok(named @ ("cpu" | "cuda")) => named.to_owned(),
        _ => if warpwire::gpus().is_ok() { "cuda" } else { "cpu" }.to_owned(),
    };
    assert_eq!(report["device"], device);
    assert_eq!(report["gpus"].as_array().unwrap().is_empty(), device == "cpu");
    assert_eq!(report["routes"], serde_json::json!(["direct"]));
    assert_eq!(report["ranks"], ranks);
    assert_eq!(report["ranks_as"], ranks_as);
}
