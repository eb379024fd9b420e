//! The settings of `reknit check` and `reknit config`.

use std::path::Path;

use clap::{Arg, ArgMatches, Command};
use reknit_protocol::Rendezvous;

use crate::layers::Layers;
use crate::settings::{SETTINGS, Scope, config_flag, json_flag};
use crate::{
    Environment, Error, NodeConfig, ProgramKind, RunConfig, WorkerCount, rendezvous, run_command,
};

#[derive(Clone, Debug, PartialEq)]
pub struct CheckConfig {
    /// None to check this node alone.
    pub rendezvous: Option<Rendezvous>,
    pub node: NodeConfig,
    pub json: bool,
}

pub fn check_command() -> Command {
    let settings = SETTINGS.iter().filter(|setting| {
        matches!(setting.scope, Scope::Rendezvous | Scope::Node)
            && !matches!(setting.heading, "Policy" | "Reboot" | "Seeing" | "Kubernetes")
    });
    Command::new("check")
        .after_help("Example:\n  reknit check --config job.yaml")
        .about(
            "Test this node; with --nnodes, run it on each node, and they are tested in pairs too",
        )
        .args_override_self(true)
        .args([config_flag(), json_flag()])
        .args(settings.map(|setting| setting.flag()))
}

impl CheckConfig {
    pub fn load(flags: &ArgMatches, environment: Environment<'_>) -> Result<Self, Error> {
        let layers = Layers::new(flags, environment)?;
        // A job's own file names its rendezvous, and a node must be able to be checked without the rest.
        let wants_others =
            layers.given("nnodes").is_some_and(|given| given.place.starts_with("--"));
        Ok(Self {
            rendezvous: if wants_others {
                rendezvous::among_nodes(&layers, &mut Vec::new())?
            } else {
                None
            },
            node: NodeConfig { reboot: None, ..NodeConfig::load(&layers)? },
            json: flags.get_flag("json"),
        })
    }
}

pub fn config_command() -> Command {
    let check = Command::new("check")
        .about("Say whether a config file can be used, and if not, where it is wrong")
        .arg(Arg::new("file").value_name("FILE").required_unless_present("config"))
        .arg(config_flag().hide(true).conflicts_with("file"));
    Command::new("config")
        .after_help("Example:\n  reknit config check job.yaml")
        .about("Check a config file, or print its JSON Schema")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([
            check,
            Command::new("schema").about("Print the JSON Schema of a config file"),
        ])
}

/// Reads a file as `reknit run` and `reknit agent` would. Gives the node's part, and remarks.
pub fn check_file(
    path: &Path,
    environment: Environment<'_>,
) -> Result<(NodeConfig, Vec<String>), Error> {
    let flags = run_command().get_matches_from(["run", "script"]);
    // No variable may hide a wrong value in the file.
    let only_the_file = |name: &str| match name {
        "REKNIT_CONFIG" => Some(path.display().to_string()),
        crate::SECRET_VARIABLE => environment(name),
        _ => None,
    };
    let layers = Layers::new(&flags, &only_the_file)?;
    layers.get("listen", crate::values::endpoint)?;
    let (node, mut run) = (NodeConfig::load(&layers)?, RunConfig::load(&flags, &only_the_file)?);
    if let (Some(mesh), WorkerCount::Exactly(seats), Some(_), Some(_)) =
        (run.overrides.mesh, run.workers, layers.given("nproc-per-node"), layers.given("script"))
        && run.rendezvous.is_none()
    {
        mesh.fit(seats).map_err(|misfit| layers.refuse("mesh", misfit.to_string()))?;
    }
    let script = layers.given("script").filter(|_| run.program.kind == ProgramKind::Script);
    if let Some(script) = script.filter(|script| !Path::new(&script.text).exists()) {
        run.remarks.push(format!(
            "{}: there is no {} here, and a job would not start.",
            script.place, script.text
        ));
    }
    Ok((node, run.remarks))
}
