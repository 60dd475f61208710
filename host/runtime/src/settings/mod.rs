//! Settings: their declarations, their values, and where each value came from.

mod declared;
mod list;
mod types;

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

pub(crate) use declared::{Declaration, Declared};
pub(crate) use list::*;
pub use types::{Algorithm, DeviceKind};
pub(crate) use types::{
    Connecting, DoorbellMode, Exchange, Milliseconds, NvlinkReach, OnFault, PeerAccess, PortCount,
    Staging, checked_timeout,
};
use warpwire_bootstrap as bootstrap;
use warpwire_bootstrap::{Error, Result, ensure, error, warn_once};

const PREFIX: &str = "WARPWIRE_";
/// Prefixes of variables that are not settings but get no warning: the tests' own, and the one that build scripts
/// set.
const RESERVED: [&str; 2] = ["WARPWIRE_TEST_", "WARPWIRE_PTX"];

/// Where a setting's value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SettingSource {
    /// The setting was not given, and has its default.
    Default,
    /// Its environment variable.
    Environment,
    /// The variables of torchrun, mpirun or srun.
    Launcher,
    /// A method of [`Builder`](crate::lifecycle::Builder).
    Builder,
}

impl Display for SettingSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Default => "default",
            Self::Environment => "environment",
            Self::Launcher => "launcher",
            Self::Builder => "builder",
        })
    }
}

/// One setting, with its description and its value: what NCCL calls a parameter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// Its environment variable.
    pub name: &'static str,
    /// The values that it takes, in words.
    pub kind: String,
    /// Its default value, or the rule that holds without a value.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
    /// Whether it must be the same on all ranks.
    pub shared: bool,
    /// Its value, or `None` if it is not set and has no fixed default. A secret reads `<hidden>`.
    pub value: Option<String>,
    /// Where the value came from.
    pub source: SettingSource,
    /// Why the value is invalid, if it is.
    pub error: Option<Error>,
}

/// The values of all settings at one moment. `Display` prints them, one on each line, like `ncclParamDumpAll`.
///
/// ```
/// use warpwire::{Communicator, SettingSource};
///
/// let settings = Communicator::builder().proxy_threads(2).settings();
/// let threads = settings.get("WARPWIRE_PROXY_THREADS")?;
/// assert_eq!((threads.value.as_deref(), threads.source), (Some("2"), SettingSource::Builder));
/// println!("{settings}");
/// # Ok::<(), warpwire::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Settings {
    /// The values that were given, by name, including names that are not settings.
    given: BTreeMap<String, (String, SettingSource)>,
}

impl Settings {
    /// Reads the settings from the environment. A variable counts as unset if it is empty, or if it spells out a
    /// default that is the absence of a value, such as `off`.
    pub fn from_env() -> Self {
        let mut given = BTreeMap::new();
        for (name, value) in bootstrap::launcher_settings() {
            given.insert(name.to_owned(), (value, SettingSource::Launcher));
        }
        for (name, value) in std::env::vars_os() {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            if name.starts_with(PREFIX) && !means_unset(&name, &value) {
                given.insert(name.into(), (value.into(), SettingSource::Environment));
            }
        }
        Self { given }
    }

    /// Returns every setting, in the order of the manual, like `ncclParamGetAllParameterKeys`.
    pub fn iter(&self) -> impl Iterator<Item = Setting> {
        ALL.iter().map(|declaration| self.describe(declaration))
    }

    /// Returns the setting called `name`, like `ncclParamGetParameter`.
    ///
    /// # Errors
    /// `Invalid` if there is no such setting. The message suggests the nearest name.
    pub fn get(&self, name: &str) -> Result<Setting> {
        find(name).map(|declaration| self.describe(declaration))
    }

    /// Returns a warning for each `WARPWIRE_` variable that is not a setting, with the nearest name that is.
    pub fn warnings(&self) -> Vec<String> {
        let names = self.given.iter().filter(|(name, (_, source))| {
            *source == SettingSource::Environment
                && !RESERVED.iter().any(|ours| name.starts_with(ours))
        });
        names.filter_map(|(name, _)| Some(find(name).err()?.to_string())).collect()
    }

    /// Validates every value, as connecting does. NCCL has no equivalent.
    ///
    /// # Errors
    /// `Invalid` at the first bad value, or if a builder was given a name that is not a setting or that only the
    /// environment can set.
    pub fn check(&self) -> Result<()> {
        for (name, _) in
            self.given.iter().filter(|(_, (_, source))| *source == SettingSource::Builder)
        {
            ensure!(
                !find(name)?.spec.environment_only,
                "a builder cannot set {name}; it is read from the environment alone"
            );
        }
        self.iter().find_map(|setting| setting.error).map_or(Ok(()), Err)
    }

    /// Records a value that was given to a builder.
    pub(crate) fn set(&mut self, name: &str, value: impl Display) {
        self.given.insert(name.to_owned(), (value.to_string(), SettingSource::Builder));
    }

    /// These values, and the environment's for the rest.
    pub(crate) fn over_env(&self) -> Self {
        let mut all = Self::from_env();
        all.given.extend(self.given.clone());
        all.given.retain(|name, (value, _)| !means_unset(name, value));
        all
    }

    /// The value of a setting that has no fixed default, if it was given one.
    pub(crate) fn read<T>(&self, setting: &Declared<T>) -> Result<Option<T>>
    where
        T: FromStr<Err: Display>,
    {
        let Declared(declaration, _) = setting;
        let parsed = self.text(declaration).0.map(|text| declaration.spec.parse(text));
        parsed.transpose().map_err(|cause| self.refuse(declaration, &cause))
    }

    /// The value of a setting that has a default, or that is needed.
    pub(crate) fn value<T: FromStr<Err: Display>>(&self, setting: &Declared<T>) -> Result<T> {
        self.read(setting)?.ok_or_else(|| error!(Invalid, "{} is not set", setting.0.name))
    }

    /// Logs each of the warnings, once per process.
    pub(crate) fn warn_once(&self) {
        self.warnings().into_iter().for_each(warn_once);
    }

    pub(crate) fn source<T>(&self, setting: &Declared<T>) -> SettingSource {
        self.text(&setting.0).1
    }

    fn text(&self, declaration: &Declaration) -> (Option<&str>, SettingSource) {
        match self.given.get(declaration.name) {
            Some((value, source)) => (Some(value), *source),
            None => (declaration.spec.default.ok(), SettingSource::Default),
        }
    }

    fn refuse(&self, declaration: &Declaration, cause: &str) -> Error {
        let (text, source) = self.text(declaration);
        let (name, text) = (declaration.name, text.unwrap_or_default().escape_debug());
        error!(Invalid, "{name} is `{text}`, from the {source}: {cause}")
    }

    fn describe(&self, declaration: &Declaration) -> Setting {
        let Declaration { name, help, spec, check } = declaration;
        let (text, source) = self.text(declaration);
        let cause = text.and_then(|text| check(spec, text).err());
        Setting {
            name,
            kind: spec.kind().into(),
            default: spec.default.unwrap_or_else(|rule| rule),
            help: help.trim(),
            shared: spec.shared,
            value: text.map(|text| if spec.secret { "<hidden>" } else { text }.to_owned()),
            source,
            error: cause.map(|cause| self.refuse(declaration, &cause)),
        }
    }
}

impl Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|Setting { name, value, source, default, .. }| match value {
            Some(value) => writeln!(f, "{name}={} ({source})", value.escape_debug()),
            None => writeln!(f, "{name} is not set ({default})"),
        })
    }
}

/// Leaves out the defaults and the secrets.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let given = self.iter().filter(|setting| setting.source != SettingSource::Default);
        f.debug_map().entries(given.filter_map(|one| Some((one.name, one.value?)))).finish()
    }
}

/// Returns the value of `WARPWIRE_TIMEOUT_MS` in `settings`.
pub fn timeout_of(settings: &Settings) -> Result<std::time::Duration> {
    Ok(settings.value(&TIMEOUT_MS)?.0)
}

fn find(name: &str) -> Result<&'static Declaration> {
    ALL.iter().copied().find(|declaration| declaration.name == name).ok_or_else(|| {
        let upper = name.to_uppercase();
        let stem = upper.strip_prefix(PREFIX).unwrap_or(&upper);
        let likeness = |known: &&str| strsim::jaro_winkler(stem, &known[PREFIX.len()..]);
        let names = ALL.iter().map(|declaration| declaration.name);
        let nearest = names.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
        error!(Invalid, "{} is no setting; the nearest is {nearest}", name.escape_debug())
    })
}

fn means_unset(name: &str, text: &str) -> bool {
    let declaration = ALL.iter().find(|declaration| declaration.name == name);
    declaration.map_or(text.is_empty(), |declaration| declaration.spec.means_unset(text))
}
