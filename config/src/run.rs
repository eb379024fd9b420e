//! The settings of `reknit run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Arg, ArgMatches, Command, value_parser};
use reknit_policies::HangTimeout;
use reknit_protocol::{Overrides, Rendezvous, Signal};

use crate::layers::Layers;
use crate::settings::{SETTINGS, Scope, config_flag};
use crate::{Environment, Error, EventFile, NodeConfig, PerRank, WorkerCount, rendezvous, values};

const DEFAULT_SIGNALS: &str = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgramKind {
    Script,
    Module,
    Executable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    pub kind: ProgramKind,
    pub name: OsString,
    pub args: Vec<OsString>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Logs {
    pub dir: Option<PathBuf>,
    pub redirects: PerRank,
    pub tee: PerRank,
    /// The local ranks whose output is shown; all of them if none is named.
    pub shown: Option<Vec<u32>>,
    pub prefix: Option<String>,
    pub stdout_filters: Vec<String>,
    pub stderr_filters: Vec<String>,
}

/// For a supervisor that ends the whole job on exit code 2, and otherwise starts the node again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retries {
    Left,
    Spent,
}

impl Retries {
    fn parse(text: &str) -> Result<Self, String> {
        let (used, allowed) = text
            .split_once('/')
            .ok_or_else(|| format!("`{text}` is not two numbers, as in 0/3"))?;
        let (used, allowed) = (values::number(used.trim())?, values::number(allowed.trim())?);
        Ok(if used < allowed { Self::Left } else { Self::Spent })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunConfig {
    pub program: Program,
    pub python: Option<PathBuf>,
    pub workers: WorkerCount,
    /// The job's name; none if it is to be made up.
    pub job: Option<String>,
    pub role: String,
    /// None for a job of one node, whose workers meet at `master_addr`.
    pub rendezvous: Option<Rendezvous>,
    /// For the agent in this process, if there is one.
    pub node: NodeConfig,
    pub master_addr: String,
    /// Zero for any free port.
    pub master_port: u16,
    pub overrides: Overrides,
    /// As in `Register`.
    pub file: Option<(String, Overrides)>,
    pub events: Option<EventFile>,
    pub warm_start: bool,
    pub hang_timeout: HangTimeout,
    /// For the shim: `auto`, `native` or `gloo`.
    pub plane: &'static str,
    /// `auto`, `transformers`, `lightning` or `off`.
    pub adapter: &'static str,
    /// In bytes, and zero for none. None leaves these two to the workers.
    pub snapshot_memory: Option<u64>,
    pub snapshot_every: Option<u32>,
    pub virtual_local_rank: bool,
    pub numa_binding: Option<&'static str>,
    pub signals: Vec<Signal>,
    pub shutdown_timeout: Duration,
    pub agent: Option<PathBuf>,
    pub agent_timeout: Duration,
    pub retries: Option<Retries>,
    pub logs: Logs,
    /// The job is one trial of `reknit rehearse`.
    pub is_rehearsal: bool,
    /// One line for each setting that was given and does nothing.
    pub remarks: Vec<String>,
}

pub fn run_command() -> Command {
    let settings = SETTINGS
        .iter()
        .filter(|setting| !matches!(setting.scope, Scope::Agent | Scope::Store | Scope::File));
    let program = Arg::new("program")
        .value_names(["SCRIPT", "ARGS"])
        .help("The training script. Everything after its name is the script's own [default: `script` and `args` in --config]")
        .num_args(1..)
        .trailing_var_arg(true)
        .value_parser(value_parser!(OsString));
    Command::new("run")
        .about("Run a training script on this node, as torchrun does, and keep it running")
        .override_usage("reknit run [OPTIONS] SCRIPT [ARGS]...")
        .after_help(
            "Each flag is also a variable (REKNIT_ON_FAILURE, and PET_* for torchrun's) and a key \
             in --config (on_failure).\n\n\
             Examples:\n  \
             reknit run --nproc-per-node 4 train.py --lr 3e-4\n  \
             reknit run --nnodes 2 --rdzv-backend c10d --rdzv-endpoint gpu-01:29400 train.py\n  \
             reknit run --config job.yaml",
        )
        // argparse allows both, and torchrun's users rely on them.
        .infer_long_args(true)
        .args_override_self(true)
        .args([program, config_flag()])
        .args(settings.map(|setting| setting.flag()))
}

impl RunConfig {
    pub fn load(flags: &ArgMatches, environment: Environment<'_>) -> Result<Self, Error> {
        let layers = Layers::new(flags, environment)?;
        let mut remarks = Vec::new();
        for setting in SETTINGS {
            if let (Some(why), Some(given)) = (setting.why_unused(), layers.given(setting.name)) {
                remarks.push(format!("{} has no effect here. {why}.", given.place));
            }
        }
        let standalone = layers.switch("standalone")?;
        let rendezvous = rendezvous::among_nodes(&layers, &mut remarks)?;
        let (master_addr, master_port) = match rendezvous {
            Some(_) => Default::default(),
            None => rendezvous::on_one_node(&layers, &mut remarks)?,
        };
        let agent = layers.path("agent");
        // One file may serve both processes, but a flag is meant for this one.
        let given =
            SETTINGS.iter().filter(|s| s.scope == Scope::Node).filter_map(|s| layers.given(s.name));
        for given in given.filter(|given| agent.is_some() && given.place.starts_with("--")) {
            remarks
                .push(format!("{} has no effect with --agent. Give it to the agent.", given.place));
        }
        let modes = ["node", "socket", "exclusive", "core-complex"];
        let adapters = ["auto", "transformers", "lightning", "off"];
        let default_signals = || values::signals(DEFAULT_SIGNALS).unwrap_or_default();
        let config = Self {
            program: program(flags, &layers)?,
            python: layers.path("python"),
            workers: layers
                .get("nproc-per-node", values::worker_count)?
                .unwrap_or(WorkerCount::Exactly(1)),
            job: match &rendezvous {
                Some(rendezvous) => Some(rendezvous.job.clone()),
                None => layers.text("rdzv-id").filter(|_| !standalone),
            },
            rendezvous,
            node: if agent.is_some() { NodeConfig::default() } else { NodeConfig::load(&layers)? },
            role: layers.text("role").unwrap_or_else(|| "default".into()),
            master_addr,
            master_port,
            overrides: layers.overrides()?,
            file: layers.file_path.clone().zip(Some(layers.without_file().overrides()?)),
            events: EventFile::load(&layers)?,
            hang_timeout: layers.get("hang-timeout", values::hang_timeout)?.unwrap_or_default(),
            warm_start: !layers.switch("no-warm-start")?,
            plane: layers
                .get("plane", |text| values::one_of("plane", text, &["auto", "native", "gloo"]))?
                .unwrap_or("auto"),
            adapter: layers
                .get("adapter", |text| values::one_of("adapter", text, &adapters))?
                .unwrap_or("off"),
            snapshot_memory: layers.get("snapshot-memory", values::snapshot_memory)?.flatten(),
            snapshot_every: layers.get("snapshot-every", values::snapshot_every)?.flatten(),
            virtual_local_rank: layers.switch("virtual-local-rank")?,
            numa_binding: layers
                .get("numa-binding", |text| values::one_of("mode", text, &modes))?,
            signals: layers
                .get("signals-to-handle", values::signals)?
                .unwrap_or_else(default_signals),
            shutdown_timeout: layers
                .get("shutdown-timeout", values::duration)?
                .unwrap_or(Duration::from_secs(30)),
            agent,
            agent_timeout: layers
                .get("agent-timeout", values::duration)?
                .unwrap_or(Duration::from_secs(60)),
            retries: layers.get("pod-retries", Retries::parse)?,
            logs: logs(&layers)?,
            is_rehearsal: false,
            remarks,
        };
        if config.numa_binding.is_some() && config.program.kind == ProgramKind::Executable {
            return Err(layers.refuse(
                "numa-binding",
                "it needs a Python script; run the program under numactl instead",
            ));
        }
        Ok(config)
    }
}

fn program(flags: &ArgMatches, layers: &Layers<'_>) -> Result<Program, Error> {
    let kind =
        match (layers.switch("run-path")?, layers.switch("module")?, layers.switch("no-python")?) {
            (true, _, _) | (false, false, false) => ProgramKind::Script,
            (false, true, false) => ProgramKind::Module,
            (false, false, true) => ProgramKind::Executable,
            (false, true, true) => {
                return Err(layers.refuse("no-python", "it excludes --module; give one of the two"));
            }
        };
    let mut words = flags.get_many::<OsString>("program").into_iter().flatten().cloned();
    match (words.next(), layers.text("script")) {
        (Some(name), _) => Ok(Program { kind, name, args: words.collect() }),
        (None, Some(name)) => Ok(Program {
            kind,
            name: name.into(),
            args: layers.file.args.iter().map(Into::into).collect(),
        }),
        (None, None) => Err(Error {
            place: "reknit run".into(),
            problem: "name the SCRIPT to run, or give `script` in --config".into(),
        }),
    }
}

fn logs(layers: &Layers<'_>) -> Result<Logs, Error> {
    let list = |name| layers.text(name).map_or_else(Vec::new, |text| values::text_list(&text));
    Ok(Logs {
        dir: layers.path("log-dir"),
        redirects: layers.get("redirects", values::per_rank)?.unwrap_or_default(),
        tee: layers.get("tee", values::per_rank)?.unwrap_or_default(),
        shown: layers.get("local-ranks-filter", values::numbers)?,
        prefix: layers.text("log-line-prefix-template"),
        stdout_filters: list("duplicate-stdout-filters"),
        stderr_filters: list("duplicate-stderr-filters"),
    })
}
