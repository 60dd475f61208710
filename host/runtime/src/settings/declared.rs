//! How a setting is declared.

use std::borrow::Cow;
use std::fmt::Display;
use std::marker::PhantomData;
use std::str::FromStr;

/// What a declaration says beside the name, the type and the help.
pub(super) struct Spec {
    kind: &'static str,
    range: Option<(usize, usize)>,
    /// The text that stands in for a missing value, or else a description of what happens then.
    pub(super) default: Result<&'static str, &'static str>,
    /// Other words that ask for the default.
    synonyms: &'static [&'static str],
    pub(super) shared: bool,
    pub(super) secret: bool,
    pub(super) environment_only: bool,
}

impl Spec {
    /// Declares a setting that takes whatever its type can parse. `kind` describes that in words.
    pub(super) const fn of(kind: &'static str) -> Self {
        let (default, synonyms) = (Err("none"), &[]);
        Self {
            kind,
            range: None,
            default,
            synonyms,
            shared: false,
            secret: false,
            environment_only: false,
        }
    }

    pub(super) const fn between(least: usize, most: usize) -> Self {
        Self { range: Some((least, most)), ..Self::of("integer") }
    }

    pub(super) const fn default(self, text: &'static str) -> Self {
        Self { default: Ok(text), ..self }
    }

    /// There is no fixed default, and `rule` says what holds instead.
    pub(super) const fn otherwise(self, rule: &'static str) -> Self {
        Self { default: Err(rule), ..self }
    }

    /// These words, as values, ask for the default too.
    pub(super) const fn or(self, synonyms: &'static [&'static str]) -> Self {
        Self { synonyms, ..self }
    }

    /// Declares a feature that is off by default, so that `off`, `0` and the like leave it unset.
    pub(super) const fn switch(self) -> Self {
        self.or(&["off", "none", "no", "false", "0"])
    }

    /// Documents that the ranks must agree on the setting. The code that reads it does the comparison.
    pub(super) const fn shared(self) -> Self {
        Self { shared: true, ..self }
    }

    /// Its value is never shown.
    pub(super) const fn secret(self) -> Self {
        Self { secret: true, ..self }
    }

    /// It is read before there is a builder.
    pub(super) const fn environment_only(self) -> Self {
        Self { environment_only: true, ..self }
    }

    /// Returns whether `text` means that the setting is unset: it is empty, or names a default that is not a value.
    pub(super) fn means_unset(&self, text: &str) -> bool {
        let is = |word: &&str| word.eq_ignore_ascii_case(text.trim());
        text.is_empty() || self.default.err().iter().chain(self.synonyms).any(is)
    }

    pub(super) fn kind(&self) -> Cow<'static, str> {
        self.range.map_or(self.kind.into(), |(least, most)| format!("{least} to {most}").into())
    }

    pub(super) fn parse<T: FromStr<Err: Display>>(&self, text: &str) -> Result<T, String> {
        let text = text.trim();
        if let Some((least, most)) = self.range
            && !text.parse().is_ok_and(|value| (least..=most).contains(&value))
        {
            return Err(format!("it can be {least} to {most}"));
        }
        text.parse().map_err(|cause: T::Err| cause.to_string())
    }
}

pub(crate) struct Declaration {
    pub(crate) name: &'static str,
    pub(super) help: &'static str,
    pub(super) spec: Spec,
    pub(super) check: fn(&Spec, &str) -> Result<(), String>,
}

/// A setting whose values are `T`s.
pub(crate) struct Declared<T>(pub(crate) Declaration, pub(super) PhantomData<fn() -> T>);

/// Makes a `Declared` static of each entry, and the list `ALL`.
macro_rules! declare {
    ($($(#[doc = $help:literal])+ $name:ident: $type:ty = $spec:expr;)*) => {
        $(pub(crate) static $name: super::Declared<$type> = super::Declared(
            super::Declaration {
                name: concat!("WARPWIRE_", stringify!($name)),
                help: concat!($($help),+),
                spec: $spec,
                check: |spec, text| spec.parse::<$type>(text).map(drop),
            },
            std::marker::PhantomData,
        );)*
        pub(super) static ALL: &[&super::Declaration] = &[$(&$name.0),*];
    };
}
pub(super) use declare;
