//! The settings of `reknit agent`.

use std::path::PathBuf;

use clap::{ArgMatches, Command};
use reknit_protocol::{Meeting, Wishes};

use crate::layers::Layers;
use crate::settings::{SETTINGS, Scope, config_flag};
use crate::{Environment, Error, NodeConfig, meeting};

#[derive(Clone, Debug, PartialEq)]
pub struct AgentConfig {
    pub socket: PathBuf,
    pub wishes: Wishes,
    /// For a runner that names no other nodes itself.
    pub meeting: Option<Meeting>,
    pub node: NodeConfig,
    pub events: Option<PathBuf>,
    /// One line for each setting that was given and does nothing.
    pub remarks: Vec<String>,
}

pub fn agent_command() -> Command {
    let settings = SETTINGS.iter().filter(|setting| {
        matches!(setting.scope, Scope::Agent | Scope::Both | Scope::Meeting | Scope::Node)
    });
    Command::new("agent")
        .about("Run the long-lived agent, which serves `reknit run --agent`")
        .args_override_self(true)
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
        let mut remarks = Vec::new();
        Ok(Self {
            socket: layers.path("socket").ok_or_else(no_socket)?,
            wishes: layers.wishes()?,
            meeting: meeting::among_nodes(&layers, &mut remarks)?,
            node: NodeConfig::load(&layers)?,
            events: layers.path("events"),
            remarks,
        })
    }
}
