//! The settings of `reknit agent`.

use std::path::PathBuf;

use clap::{ArgMatches, Command};
use reknit_protocol::Wishes;

use crate::layers::Layers;
use crate::settings::{SETTINGS, Scope, config_flag};
use crate::{Environment, Error};

#[derive(Clone, Debug, PartialEq)]
pub struct AgentConfig {
    pub socket: PathBuf,
    pub wishes: Wishes,
    pub events: Option<PathBuf>,
}

pub fn agent_command() -> Command {
    let settings =
        SETTINGS.iter().filter(|setting| matches!(setting.scope, Scope::Agent | Scope::Both));
    Command::new("agent")
        .about("Run the long-lived agent, which serves `reknit run --agent`")
        .arg(config_flag())
        .args(settings.map(|setting| setting.flag()))
}

impl AgentConfig {
    pub fn load(flags: &ArgMatches, environment: Environment<'_>) -> Result<Self, Error> {
        let layers = Layers::new(flags, environment)?;
        let no_socket = || {
            layers.refuse(
                "socket",
                "the agent needs one; give the flag, or `socket` in the config file",
            )
        };
        Ok(Self {
            socket: layers.path("socket").ok_or_else(no_socket)?,
            wishes: layers.wishes()?,
            events: layers.path("events"),
        })
    }
}
