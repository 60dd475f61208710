//! A deadline, and what a user changes to lengthen it.

use std::time::Duration;

use warpwire_bootstrap::{Error, ErrorKind, Result, reword};

use crate::settings::{self, SettingSource, Settings};

const ADVICE: &str = "to wait longer, raise";

#[derive(Clone)]
pub(crate) struct Deadline {
    pub(crate) span: Duration,
    /// The variable or the argument that set it.
    origin: String,
}

impl Deadline {
    pub(crate) fn new(span: Duration, origin: &str) -> Self {
        Self { span, origin: origin.to_owned() }
    }

    /// Returns a communicator's deadline. `argument` is what a layer above the builder, such as Python, calls it.
    pub(crate) fn of(settings: &Settings, argument: Option<&str>) -> Result<Self> {
        let variable = settings::TIMEOUT_MS.0.name;
        let origin = match (argument, settings.get(variable)?.source) {
            (Some(argument), _) => argument.to_owned(),
            (None, SettingSource::Builder) => {
                format!("the communicator's `timeout`, which overrides {variable}")
            }
            (None, _) => variable.to_owned(),
        };
        Ok(Self { span: settings::timeout_of(settings)?, origin })
    }

    pub(crate) fn with_span(&self, span: Duration) -> Self {
        Self { span, ..self.clone() }
    }

    pub(crate) fn advice(&self) -> String {
        format!("{ADVICE} {}", self.origin)
    }

    /// Adds the advice to a timeout that has none.
    pub(crate) fn advise(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Timeout if !error.to_string().contains(ADVICE) => {
                reword(error, |text| format!("{text}; {}", self.advice()))
            }
            _ => error,
        }
    }
}
