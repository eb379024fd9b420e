//! The settings of `reknit drill`.

use std::path::{Path, PathBuf};

use clap::{Arg, ArgMatches, Command};

use crate::scenario::{self, TIMEOUT};
use crate::{
    Blow, Error, Expectations, FaultKind, Scenario, Target, job_flag, json_flag, switch, values,
};

/// The flags that describe one fault.
const OF_A_FAULT: [&str; 4] = ["rank", "node", "for", "factor"];

#[derive(Clone, Debug, PartialEq)]
pub struct DrillConfig {
    pub scenario: Scenario,
    pub job: Option<String>,
    pub is_dry: bool,
    pub asks: bool,
    pub is_forced: bool,
    pub json: bool,
    pub junit: Option<PathBuf>,
}

pub fn drill_command() -> Command {
    let options = [
        ("rank", "N|random", "The rank to hit, or for a fault of a node, that rank's node"),
        ("node", "NAME|leader|random", "The node to hit, with all of its workers"),
        (
            "for",
            "TIME",
            "How long a freeze, a slowdown or a partition lasts [default: 10s; for slow, until it is noticed]",
        ),
        ("factor", "X", "How many times slower [default: 4]"),
        ("seed", "N", "For random choices [default: the file's, or a new one]"),
        ("timeout", "TIME", "How long the job may take to settle [default: 5m]"),
        (
            "expect-action",
            "LIST",
            "Fail unless every action is among these; `none` allows no action",
        ),
        ("expect-stall", "TIME", "Fail if a stall is longer"),
        ("expect-steps-lost", "N", "Fail if more committed steps are done again"),
        ("expect-size", "N|same", "Fail unless the job ends up with this many ranks"),
        ("junit", "FILE", "Write the verdict there as JUnit XML"),
    ];
    let what = Arg::new("what").value_name("FAULT|FILE").required(true);
    Command::new("drill")
        .about("Break the job on purpose, and judge its recovery")
        .after_help(
            "Examples:\n  \
             reknit drill kill --rank 2 --dry-run\n  \
             reknit drill partition --node leader --for 20s --expect-stall 5s\n  \
             reknit drill examples/drills/random.yaml --yes --junit drill.xml",
        )
        .arg(
            what.help(
                "kill, freeze, slow, partition, reboot, agent-crash, bit-flip, or a YAML file of faults",
            ),
        )
        .args(
            options
                .map(|(name, value, help)| Arg::new(name).long(name).value_name(value).help(help)),
        )
        .args([
            switch("dry-run", "Only show the likely effect"),
            switch("yes", "Do not ask first").short('y'),
            switch("force", "Go ahead with a fault that would end the job"),
            job_flag(),
            json_flag(),
        ])
}

fn get<T>(
    flags: &ArgMatches,
    name: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, Error> {
    let parsed = flags.get_one::<String>(name).map(|text| parse(text.trim()));
    parsed.transpose().map_err(|problem| refuse(name, problem))
}

fn refuse(flag: &str, problem: impl Into<String>) -> Error {
    Error { place: format!("--{flag}"), problem: problem.into() }
}

impl DrillConfig {
    pub fn load(flags: &ArgMatches) -> Result<Self, Error> {
        let what = flags.get_one::<String>("what").map_or("", String::as_str);
        let mut scenario = match FaultKind::parse(what) {
            Ok(kind) => one_fault(kind, flags)?,
            Err(problem) if !what.contains(['.', '/']) && !Path::new(what).exists() => {
                return Err(Error { place: "reknit drill".into(), problem });
            }
            Err(_) => match OF_A_FAULT.into_iter().find(|flag| flags.contains_id(flag)) {
                Some(flag) => return Err(refuse(flag, "with a file, give this in the file")),
                None => scenario::read(Path::new(what))?,
            },
        };
        let actions = |text: &str| text.split(',').map(|it| scenario::action(it.trim())).collect();
        let Scenario { seed, timeout, expect, .. } = &mut scenario;
        *seed = get(flags, "seed", values::number)?.or(*seed);
        *timeout = get(flags, "timeout", values::interval)?.unwrap_or(*timeout);
        *expect = Expectations {
            actions: get(flags, "expect-action", actions)?.unwrap_or(expect.actions.clone()),
            longest_stall: get(flags, "expect-stall", values::duration)?.or(expect.longest_stall),
            steps_lost: get(flags, "expect-steps-lost", values::number)?.or(expect.steps_lost),
            final_size: get(flags, "expect-size", scenario::size)?.or(expect.final_size),
        };
        Ok(Self {
            scenario,
            job: flags.get_one("job").cloned(),
            is_dry: flags.get_flag("dry-run"),
            asks: !flags.get_flag("yes"),
            is_forced: flags.get_flag("force"),
            json: flags.get_flag("json"),
            junit: flags.get_one::<String>("junit").map(PathBuf::from),
        })
    }
}

fn one_fault(kind: FaultKind, flags: &ArgMatches) -> Result<Scenario, Error> {
    let target = match (get(flags, "rank", Target::rank)?, get(flags, "node", Target::node)?) {
        (Some(target), None) | (None, Some(target)) => target,
        _ => return Err(refuse("rank", "give either this or --node; `reknit status` lists both")),
    };
    let (lasts, factor) =
        (get(flags, "for", scenario::length)?, get(flags, "factor", scenario::factor)?);
    let blow = Blow { kinds: vec![kind], target, at: None, lasts, factor, times: 1, every: None };
    if let Some((flag, problem)) = blow.misfit() {
        return Err(refuse(flag, problem));
    }
    let (name, expect) = (kind.name().into(), Expectations::default());
    Ok(Scenario { name, seed: None, timeout: TIMEOUT, faults: vec![blow], expect })
}
