//! The settings of `reknit explain`.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Command};
use reknit_policies::{Rulebook, Tag};
use reknit_protocol::{JobConfig, MAX_SEATS, Signal};

use crate::layers::Layers;
use crate::node::REBOOT_ACTIONS;
use crate::settings::{SETTINGS, config_flag, json_flag};
use crate::{Environment, Error, WorkerCount, rules, values};

/// The size of a job whose settings give none.
const USUAL_NODES: u32 = 4;
const MAX_REPEATS: u32 = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct DescribedFault {
    pub cause: Option<Tag>,
    pub exit_code: Option<i32>,
    pub signal: Option<Signal>,
    pub xid: Option<u32>,
    pub log: String,
    pub repeats: u32,
    pub spares: u32,
    pub remaining: Option<u32>,
    pub has_job: bool,
    pub seats_per_node: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Fault(DescribedFault),
    EventLog(PathBuf),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExplainConfig {
    pub subject: Subject,
    pub job_config: JobConfig,
    pub rules: Rulebook,
    pub can_reboot: bool,
    pub json: bool,
}

pub fn explain_command() -> Command {
    let fault = [
        ("cause", "NAME", "A cause as rules name it, such as crashed, deadlocked or node_lost"),
        ("exit-code", "N", "The worker has exited with this code"),
        ("signal", "NAME", "This signal has ended it"),
        ("xid", "N", "Its GPU has reported this Xid"),
        ("log", "TEXT", "Its last output"),
        (
            "repeats",
            "N",
            "It is the Nth such fault on its node, each a second after the last [default: 1]",
        ),
        ("spares", "N", "The job has this many spares [default: 0]"),
        ("remaining", "N", "This many workers are left [default: all others]"),
    ];
    let fault = fault.map(|(name, value, help)| {
        Arg::new(name).long(name).value_name(value).help(help).allow_negative_numbers(true)
    });
    let switch = |name: &'static str, help: &'static str| {
        Arg::new(name).long(name).help(help).action(ArgAction::SetTrue)
    };
    let fault = fault.into_iter().chain([switch("no-job", "The script has no reknit.Job")]);
    let others =
        ["nproc-per-node", "nnodes", "mesh", "on-failure", "max-restarts", "during-reboot"];
    let settings = SETTINGS.iter().filter(|s| s.heading == "Policy" || others.contains(&s.name));
    Command::new("explain")
        .after_help("Example:\n  reknit explain --config job.yaml --xid 79 --spares 1")
        .about("Show what a policy does about a fault, or about those in an event log, and why")
        .args_override_self(true)
        .arg(Arg::new("event-log").value_name("EVENTS").help("The event log of a past run"))
        .args([
            config_flag(),
            json_flag(),
            switch("can-reboot", "Take it that each node has a reboot action"),
        ])
        .args(fault.map(|flag| flag.help_heading("The fault").conflicts_with("event-log")))
        .group(
            ArgGroup::new("subject")
                .args(["event-log", "cause", "exit-code", "signal", "xid", "log"])
                .multiple(true)
                .required(true),
        )
        .args(settings.map(|setting| setting.flag()))
}

impl ExplainConfig {
    pub fn load(flags: &ArgMatches, environment: Environment<'_>) -> Result<Self, Error> {
        let layers = Layers::new(flags, environment)?;
        let (min_nodes, max_nodes) =
            layers.get("nnodes", values::node_range)?.unwrap_or((USUAL_NODES, USUAL_NODES));
        let job_config = JobConfig { min_nodes, max_nodes, ..layers.overrides()?.job_config() };
        let subject = match flags.get_one::<String>("event-log") {
            Some(path) => Subject::EventLog(path.into()),
            None => Subject::Fault(fault(flags, &layers, job_config)?),
        };
        Ok(Self {
            subject,
            job_config,
            rules: rules::rulebook(&layers)?,
            can_reboot: flags.get_flag("can-reboot")
                || REBOOT_ACTIONS.iter().any(|name| layers.given(name).is_some()),
            json: flags.get_flag("json"),
        })
    }
}

fn fault(
    flags: &ArgMatches,
    layers: &Layers<'_>,
    job_config: JobConfig,
) -> Result<DescribedFault, Error> {
    fn get<T>(
        flags: &ArgMatches,
        name: &str,
        parse: fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let parsed = flags.get_one::<String>(name).map(|text| parse(text.trim()));
        parsed.transpose().map_err(|problem| Error { place: format!("--{name}"), problem })
    }
    let seats_per_node = match layers.get("nproc-per-node", values::worker_count)? {
        Some(WorkerCount::Exactly(workers)) => workers,
        _ => job_config
            .mesh
            .seats()
            .map_or(job_config.mesh.least_seats(), |seats| seats.div_ceil(job_config.max_nodes)),
    };
    let seats = seats_per_node.saturating_mul(job_config.max_nodes);
    if seats > MAX_SEATS {
        return Err(layers.refuse("nnodes", format!("a job has {MAX_SEATS} seats at most")));
    }
    job_config.mesh.fit(seats).map_err(|misfit| layers.refuse("mesh", misfit.to_string()))?;
    let fault = DescribedFault {
        cause: get(flags, "cause", rules::cause)?,
        exit_code: get(flags, "exit-code", values::exit_code)?,
        signal: get(flags, "signal", values::signal)?,
        xid: get(flags, "xid", values::number)?,
        log: flags.get_one::<String>("log").cloned().unwrap_or_default(),
        repeats: get(flags, "repeats", values::count)?.unwrap_or(1),
        spares: get(flags, "spares", values::number)?.unwrap_or(0).min(MAX_SEATS),
        remaining: get(flags, "remaining", values::number)?,
        has_job: !flags.get_flag("no-job"),
        seats_per_node,
    };
    let refuse = |name: &str, problem| Err(Error { place: format!("--{name}"), problem });
    if fault.repeats > MAX_REPEATS {
        refuse("repeats", format!("give {MAX_REPEATS} at most"))
    } else if fault.remaining >= Some(seats) {
        refuse(
            "remaining",
            format!("the job has {seats} seats; give fewer, or raise --nnodes or --nproc-per-node"),
        )
    } else {
        Ok(fault)
    }
}
