//! The settings of `reknit agent`.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command};
use reknit_protocol::{Overrides, Rendezvous};

use crate::layers::Layers;
use crate::settings::{SETTINGS, Scope, config_flag};
use crate::{Environment, Error, EventFile, NodeConfig, node, rendezvous};

#[derive(Clone, Debug, PartialEq)]
pub struct AgentConfig {
    pub socket: PathBuf,
    pub overrides: Overrides,
    /// For a runner that names no other nodes itself.
    pub rendezvous: Option<Rendezvous>,
    pub node: NodeConfig,
    /// None where the file names a script, since its runner then writes the same log.
    pub events: Option<EventFile>,
    /// The config file, with no link in its path.
    pub file: Option<String>,
    pub own_job: Option<OwnJob>,
    pub serves_once: bool,
    /// One line for each setting that was given and does nothing.
    pub remarks: Vec<String>,
}

/// The job for which the agent starts a runner itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnJob {
    /// They hand the runner the file, and the agent's flags that outrank it.
    pub variables: Vec<(String, String)>,
}

pub fn agent_command() -> Command {
    let settings = SETTINGS.iter().filter(|setting| {
        matches!(setting.scope, Scope::Agent | Scope::Both | Scope::Rendezvous | Scope::Node)
    });
    Command::new("agent")
        .about("Run the long-lived agent: for the job that --config describes, or for `reknit run --agent`")
        .after_help(
            "Examples:\n  \
             reknit agent --config job.yaml\n  \
             reknit agent --socket /run/reknit/agent.sock --http 0.0.0.0:9477",
        )
        .args_override_self(true)
        .arg(config_flag())
        .arg(
            Arg::new("validate")
                .long("validate")
                .action(ArgAction::SetTrue)
                .help("Say what is wrong with these settings, and exit"),
        )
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
        let has_script = layers.given("script").is_some();
        let own_job = (has_script && !layers.switch("no-runner")?).then(|| OwnJob::of(&layers));
        let has_own_log = layers.without_file().given("events").is_some();
        let runner_logs = own_job.is_some() || has_script && !has_own_log;
        let usual =
            || Some(node::state_dir(&layers)?.join("agent.sock")).filter(|_| own_job.is_some());
        Ok(Self {
            socket: layers.path("socket").or_else(usual).ok_or_else(no_socket)?,
            overrides: layers.overrides()?,
            rendezvous: rendezvous::among_nodes(&layers, &mut remarks)?,
            node: NodeConfig::load(&layers)?,
            events: EventFile::load(&layers)?.filter(|_| !runner_logs),
            file: layers.file_path.clone(),
            serves_once: layers.switch("once")?,
            own_job,
            remarks,
        })
    }
}

impl OwnJob {
    fn of(layers: &Layers<'_>) -> Self {
        let shared =
            SETTINGS.iter().filter(|it| matches!(it.scope, Scope::Both | Scope::Rendezvous));
        let flags = shared.filter_map(|setting| {
            let given = layers.given(setting.name).filter(|given| given.place.starts_with("--"))?;
            Some((setting.variables().swap_remove(0), given.text))
        });
        let file = layers.file_path.clone().map(|path| ("REKNIT_CONFIG".to_owned(), path));
        Self { variables: flags.chain(file).collect() }
    }
}
