//! Finds each setting's value in the strongest place that has one, and remembers the place.

use std::path::{Path, PathBuf};

use clap::ArgMatches;
use reknit_protocol::Overrides;

use crate::settings::Setting;
use crate::{file, values};

/// Looks a variable up. Tests pass their own.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A setting that cannot be used: where it was given, and what to give instead.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct Error {
    pub(crate) place: String,
    pub(crate) problem: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Given {
    pub(crate) text: String,
    pub(crate) place: String,
}

pub(crate) struct Layers<'a> {
    flags: &'a ArgMatches,
    environment: Environment<'a>,
    pub(crate) file: file::File,
    /// The file's, with no link in it.
    pub(crate) file_path: Option<String>,
}

impl<'a> Layers<'a> {
    pub(crate) fn new(flags: &'a ArgMatches, environment: Environment<'a>) -> Result<Self, Error> {
        let path =
            flags.get_one::<String>("config").cloned().or_else(|| environment("REKNIT_CONFIG"));
        let path = path.filter(|path| !path.is_empty());
        let file = path.as_ref().map(|path| file::read(Path::new(path))).transpose()?;
        let file_path =
            path.and_then(|path| Some(std::fs::canonicalize(path).ok()?.to_str()?.into()));
        Ok(Self { flags, environment, file: file.unwrap_or_default(), file_path })
    }

    pub(crate) fn without_file(&self) -> Self {
        Self { file: file::File::default(), file_path: None, ..*self }
    }

    pub(crate) fn given(&self, name: &str) -> Option<Given> {
        let setting = Setting::find(name);
        let flag = if setting.is_switch() {
            self.flags
                .try_get_one::<bool>(name)
                .ok()
                .flatten()
                .filter(|&&on| on)
                .map(bool::to_string)
        } else {
            self.flags.try_get_one::<String>(name).ok().flatten().cloned()
        };
        let flag = flag.map(|text| Given { text, place: format!("--{name}") });
        let variables = setting.variables().into_iter();
        let variables =
            variables.filter_map(|place| Some(Given { text: (self.environment)(&place)?, place }));
        // As in torchrun, an empty value is no value.
        flag.into_iter()
            .chain(variables)
            .chain(self.file.settings.get(name).cloned())
            .find(|given| !given.text.is_empty())
    }

    pub(crate) fn get<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let Some(Given { text, place }) = self.given(name) else { return Ok(None) };
        parse(text.trim()).map(Some).map_err(|problem| Error { place, problem })
    }

    pub(crate) fn text(&self, name: &str) -> Option<String> {
        self.given(name).map(|given| given.text)
    }

    pub(crate) fn path(&self, name: &str) -> Option<PathBuf> {
        self.text(name).map(PathBuf::from)
    }

    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        (self.environment)(name).filter(|value| !value.is_empty())
    }

    pub(crate) fn switch(&self, name: &str) -> Result<bool, Error> {
        Ok(self.get(name, values::switch)?.unwrap_or(false))
    }

    /// An error about a value that is well formed, and wrong all the same.
    pub(crate) fn refuse(&self, name: &str, problem: impl Into<String>) -> Error {
        let place = self.given(name).map_or_else(|| format!("--{name}"), |given| given.place);
        Error { place, problem: problem.into() }
    }

    pub(crate) fn overrides(&self) -> Result<Overrides, Error> {
        Ok(Overrides {
            on_failure: self.get("on-failure", values::action)?,
            during_reboot: self.get("during-reboot", values::action_during_reboot)?,
            max_restarts: self.get("max-restarts", values::number)?,
            join_timeout: self.get("join-timeout", values::duration)?,
            mesh: self.get("mesh", values::mesh)?,
        })
    }
}
