//! The settings of `reknit bench`, by the flags of nccl-tests and hccl_test.

use std::path::Path;
use std::time::Duration;

use clap::{Arg, ArgMatches, Command};
use serde::{Deserialize, Serialize};

use crate::hosts::{Host, parse_hosts};
use crate::layers::Layers;
use crate::settings::{Setting, config_flag, job_flag, json_flag, switch};
use crate::{Environment, Error, JobSecret, file, secrets, values};

const MAX_BYTES: u64 = 16 << 30;
const MAX_SIZES: usize = 10_000;
const PORT: u16 = 29410;
const RANKS: u32 = 2;

/// PyTorch's name for each type, and the others that it goes by.
const TYPES: [(&str, &[&str]); 9] = [
    ("float32", &["fp32", "float"]),
    ("float16", &["fp16", "half"]),
    ("bfloat16", &["bf16", "bfp16"]),
    ("float64", &["fp64", "double"]),
    ("int8", &[]),
    ("uint8", &[]),
    ("int16", &[]),
    ("int32", &["int"]),
    ("int64", &[]),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Test {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    SendRecv,
    Barrier,
}

impl Test {
    const NAMES: [(Self, &str); 10] = [
        (Self::AllReduce, "all_reduce"),
        (Self::AllGather, "all_gather"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::AllToAll, "alltoall"),
        (Self::Broadcast, "broadcast"),
        (Self::Reduce, "reduce"),
        (Self::Gather, "gather"),
        (Self::Scatter, "scatter"),
        (Self::SendRecv, "sendrecv"),
        (Self::Barrier, "barrier"),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    fn parse(text: &str) -> Result<Vec<Self>, String> {
        let bare = text.to_lowercase().replace(['_', '-'], "");
        let bare = bare.trim_end_matches("test").trim_end_matches("perf");
        let named =
            Self::NAMES.iter().filter(|(_, name)| bare == "all" || name.replace('_', "") == bare);
        let known = || Self::NAMES.iter().map(|(_, name)| name.to_string()).chain(["all".into()]);
        Some(named.map(|(test, _)| *test).collect::<Vec<_>>())
            .filter(|tests| !tests.is_empty())
            .ok_or_else(|| values::unknown("test", text, known()))
    }
}

/// What is measured. It is equal on all nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series {
    pub tests: Vec<Test>,
    /// In bytes, smallest first.
    pub sizes: Vec<u64>,
    /// By PyTorch's names.
    pub dtype: String,
    pub op: String,
    pub root: u32,
    pub iterations: u32,
    pub warm_ups: u32,
    pub checks: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BenchConfig {
    pub series: Series,
    /// For a host whose line gives none.
    pub ranks: u32,
    /// Empty for this node alone, or with `agents` for all nodes of their job.
    pub hosts: Vec<Host>,
    pub node_rank: Option<u32>,
    pub port: u16,
    /// The other nodes' ranks start through the agents of a job, which may be named.
    pub agents: Option<Option<String>>,
    pub secret: JobSecret,
    pub encrypt_data: Option<bool>,
    pub timeout: Duration,
    pub json: bool,
}

pub fn bench_command() -> Command {
    let flags = [
        (
            "t",
            "test",
            "NAME",
            "all_reduce, all_gather, reduce_scatter, alltoall, broadcast, reduce, gather, scatter, sendrecv, barrier or all [default: all_reduce]",
        ),
        ("b", "minbytes", "SIZE", "The first size [default: 8K]"),
        ("e", "maxbytes", "SIZE", "The last size [default: 64M]"),
        ("i", "stepbytes", "SIZE", "The step between sizes, in bytes"),
        ("f", "stepfactor", "X", "Or as a factor [default: 2]"),
        (
            "d",
            "datatype",
            "TYPE",
            "fp32, fp16, bf16, fp64, int8, uint8, int16, int32 or int64 [default: fp32]",
        ),
        ("o", "op", "OP", "sum, prod, min or max [default: sum]"),
        ("r", "root", "RANK", "The root [default: 0]"),
        ("n", "iters", "N", "Timed calls for each size [default: 20]"),
        ("w", "warmup-iters", "N", "Calls before those [default: 5]"),
        ("c", "check", "0|1", "Check the results [default: 1]"),
        ("p", "ranks", "N", "Ranks on each node for which --file gives no number [default: 2]"),
    ];
    let flag =
        |(letter, long, value, help): (&'static str, &'static str, &'static str, &'static str)| {
            let flag = Arg::new(letter).short(letter.chars().next()).long(long).aliases([letter]);
            flag.value_name(value).help(help).allow_negative_numbers(true)
        };
    let long =
        |name: &'static str, value, help| Arg::new(name).long(name).value_name(value).help(help);
    let optional = |flag: Arg| flag.num_args(0..=1).default_missing_value("1");
    Command::new("bench")
        .about("Time the collectives of the native plane, and check their results")
        .after_help(
            "Each letter also takes two dashes, as in --t.\n\n\
             Examples:\n  \
             reknit bench -t all_reduce_test -b 8K -e 64M -f 2 -p 4\n  \
             reknit bench --file hosts    # the same command on each host\n  \
             reknit bench --agents        # on all nodes of the job that runs here",
        )
        .args_override_self(true)
        .args(flags.map(flag))
        .mut_arg("c", optional)
        .mut_arg("w", |flag| flag.alias("warmup_iters"))
        .mut_arg("p", |flag| flag.alias("npus"))
        .args([config_flag(), json_flag()])
        .next_help_heading("Several nodes")
        .args([
            long("file", "FILE", "The hosts, one HOST:RANKS a line"),
            optional(long("multinode", "0|1", "With 0, leave --file unread and run here alone")),
            long(
                "host-index",
                "N",
                "Which host of --file this is, from 0 [default: the one with an address here]",
            ),
            long("port", "PORT", "Where each host listens [default: 29410]"),
            switch(
                "agents",
                "Start the ranks through the agents of the job that runs on this node",
            )
            .conflicts_with_all(["host-index", "port", "secret-file", "insecure"]),
            job_flag().requires("agents"),
            long("timeout", "TIME", "How long to wait for another host or rank [default: 2m]"),
        ])
        .args(
            ["secret-file", "insecure", "encrypt-data", "no-encrypt-data"]
                .map(|name| Setting::find(name).flag()),
        )
}

struct Flags<'a>(&'a ArgMatches);

impl Flags<'_> {
    fn get<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let parsed = self.0.get_one::<String>(name).map(|text| parse(text.trim())).transpose();
        parsed.map_err(|problem| refuse(name, problem))
    }
}

fn refuse(name: &str, problem: impl Into<String>) -> Error {
    Error {
        place: format!("-{}{name}", if name.len() > 1 { "-" } else { "" }),
        problem: problem.into(),
    }
}

impl BenchConfig {
    pub fn load(matches: &ArgMatches, environment: Environment<'_>) -> Result<Self, Error> {
        let (flags, layers) = (Flags(matches), Layers::new(matches, environment)?);
        let (multinode, agents) =
            (flags.get("multinode", values::switch)?, matches.get_flag("agents"));
        let hosts = match matches.get_one::<String>("file").filter(|_| multinode != Some(false)) {
            Some(path) => parse_hosts(&file::read_text(Path::new(path), "host file")?)
                .map_err(|(line, problem)| Error { place: format!("{path}:{line}"), problem })?,
            None if multinode == Some(true) && !agents => {
                return Err(refuse("multinode", "name the hosts in a --file, or give --agents"));
            }
            None if multinode == Some(false) && agents => {
                return Err(refuse("multinode", "0 means this node alone; leave --agents out"));
            }
            None => Vec::new(),
        };
        let config = Self {
            series: series(&flags)?,
            ranks: flags.get("p", values::ranks)?.unwrap_or(RANKS),
            node_rank: flags.get("host-index", values::number)?,
            port: flags.get("port", values::port)?.unwrap_or(PORT),
            agents: agents.then(|| matches.get_one::<String>("job").cloned()),
            secret: JobSecret::load(&layers)?,
            encrypt_data: secrets::encrypts_data(&layers)?,
            timeout: flags.get("timeout", values::interval)?.unwrap_or(Duration::from_secs(120)),
            json: matches.get_flag("json"),
            hosts,
        };
        if config.node_rank.is_some_and(|at| at as usize >= config.hosts.len()) {
            let hosts = config.hosts.len();
            return Err(refuse(
                "host-index",
                format!("it counts from 0 among the hosts of --file, and there are {hosts}"),
            ));
        }
        if config.port == 0 {
            return Err(refuse("port", "hosts cannot meet at port 0; give one that all know"));
        }
        Ok(config)
    }
}

fn series(flags: &Flags<'_>) -> Result<Series, Error> {
    let dtype = |text: &str| {
        let names = TYPES.iter().flat_map(|(name, others)| others.iter().chain([name]));
        let name = values::one_of("type", text, &names.copied().collect::<Vec<_>>())?;
        Ok(TYPES.iter().find(|(_, others)| others.contains(&name)).map_or(name, |(name, _)| name))
    };
    let op = |text: &str| {
        let op = values::one_of("operation", text, &["sum", "prod", "min", "max"])?;
        Ok(op.replace("prod", "product").to_uppercase())
    };
    Ok(Series {
        tests: flags.get("t", Test::parse)?.unwrap_or(vec![Test::AllReduce]),
        sizes: sizes(flags)?,
        dtype: flags.get("d", dtype)?.unwrap_or(TYPES[0].0).into(),
        op: flags.get("o", op)?.unwrap_or("SUM".into()),
        root: flags.get("r", values::number)?.unwrap_or(0),
        iterations: flags.get("n", values::count)?.unwrap_or(20),
        warm_ups: flags.get("w", values::number)?.unwrap_or(5),
        checks: flags.get("c", values::switch)?.unwrap_or(true),
    })
}

fn sizes(flags: &Flags<'_>) -> Result<Vec<u64>, Error> {
    let size = |text: &str| match values::size(text)? {
        size @ 1..=MAX_BYTES => Ok(size),
        _ => Err(format!("give 1 byte to {}G", MAX_BYTES >> 30)),
    };
    let factor = |text: &str| {
        let factor = text.parse::<f64>().ok().filter(|factor| *factor >= 1.0);
        factor.ok_or_else(|| format!("`{text}` is not a number above 1"))
    };
    let (first, last) = (flags.get("b", size)?, flags.get("e", size)?);
    let last = last.unwrap_or(first.unwrap_or(0).max(64 << 20));
    let first = first.unwrap_or(last.min(8 << 10));
    if first > last {
        return Err(refuse("b", "the first size is above the last, which -e gives"));
    }
    let (step, factor) = (flags.get("i", size)?, flags.get("f", factor)?);
    if (step, factor) == (None, Some(1.0)) {
        return Err(refuse("f", "give a number above 1, or a step with -i"));
    }
    let factor = factor.filter(|&factor| factor > 1.0);
    let next = |&size: &u64| match (step, factor) {
        (Some(step), None) => Some(size + step),
        (_, factor) => Some(((size as f64 * factor.unwrap_or(2.0)) as u64).max(size + 1)),
    };
    let all = std::iter::successors(Some(first), |size| {
        Some(size).filter(|&&s| s <= last).and_then(next)
    });
    let sizes: Vec<u64> = all.take_while(|&size| size <= last).take(MAX_SIZES + 1).collect();
    if sizes.len() > MAX_SIZES {
        let flag = if factor.is_some() { "f" } else { "i" };
        return Err(refuse(flag, format!("that makes over {MAX_SIZES} sizes; give a larger step")));
    }
    Ok(sizes)
}
