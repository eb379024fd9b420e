//! `reknit stacks`: the Python stack of every worker on this node, with equal stacks merged.

use std::fmt::Write as _;

use clap::{Arg, ArgMatches, Command};
use reknit_base::console;
use reknit_base::error::{Doing, Error};
use reknit_config::{json_flag, switch};
use reknit_events::numbers;
use reknit_network::link;
use reknit_node::runner::SOCKET_PREFIX;
use reknit_node::runner::stacks::{Frame, JobStacks};
use reknit_protocol::{Query, wire};
use serde_json::json;
use tokio::net::UnixStream;

pub fn command() -> Command {
    Command::new("stacks")
        .after_help("Example:\n  reknit stacks --all-threads")
        .about("Show where every worker on this node is, even one that is stuck in native code")
        .arg(
            Arg::new("job")
                .long("job")
                .value_name("ID")
                .help("Only this job [default: all of yours]"),
        )
        .arg(switch("all-threads", "Show other threads than the main one too"))
        .arg(json_flag())
}

/// The workers that are in one place.
struct Merged<'a> {
    seats: Vec<u32>,
    main: bool,
    frames: &'a [Frame],
}

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let wanted = flags.get_one::<String>("job");
    let jobs = super::block_on(ask_runners(wanted))?;
    if jobs.is_empty() {
        let job = wanted.map_or_else(|| "no job".to_owned(), |job| format!("no job named {job}"));
        return Err(Error::Failed(format!(
            "{job} of yours runs on this node; run this where `reknit run` runs"
        )));
    }
    let all_threads = flags.get_flag("all-threads");
    let text = if flags.get_flag("json") {
        let jobs: Vec<_> = jobs.iter().map(|job| to_json(job, all_threads)).collect();
        format!("{}\n", json!({ "version": 1, "jobs": jobs }))
    } else {
        console::plain(
            &jobs.iter().map(|job| to_text(job, all_threads)).collect::<Vec<_>>().join("\n"),
        )
    };
    super::print(&text);
    Ok(0)
}

async fn ask_runners(wanted: Option<&String>) -> Result<Vec<JobStacks>, Error> {
    let mut jobs = Vec::new();
    for name in link::abstract_sockets(SOCKET_PREFIX).doing("list this node's sockets")? {
        // A job that has just ended, or that is someone else's, is passed over.
        if let Ok(Ok(Some(job))) = tokio::time::timeout(link::PATIENCE, ask(&name, wanted)).await {
            jobs.push(job);
        }
    }
    Ok(jobs)
}

async fn ask(name: &str, wanted: Option<&String>) -> Result<Option<JobStacks>, link::Error> {
    let mut stream = UnixStream::connect(format!("\0{name}")).await?;
    wire::agree(wire::VERSIONS, link::greet(&mut stream).await?.versions)?;
    link::write(&mut stream, &Query::Stacks(wanted.cloned())).await?;
    link::read(&mut stream).await
}

/// Main threads first, and the rarest place first: the odd one out is the likely culprit.
fn merge(job: &JobStacks, all_threads: bool) -> Vec<Merged<'_>> {
    let mut merged: Vec<Merged<'_>> = Vec::new();
    for worker in &job.workers {
        let threads =
            worker.threads.iter().flatten().take(if all_threads { usize::MAX } else { 1 });
        for (index, frames) in threads.enumerate() {
            match merged.iter_mut().find(|m| m.main == (index == 0) && m.frames == frames) {
                Some(same) if same.seats.last() == Some(&worker.seat.0) => {}
                Some(same) => same.seats.push(worker.seat.0),
                None => {
                    merged.push(Merged { seats: vec![worker.seat.0], main: index == 0, frames })
                }
            }
        }
    }
    merged.sort_by_key(|merged| (!merged.main, merged.seats.len()));
    merged
}

fn to_text(job: &JobStacks, all_threads: bool) -> String {
    let mut text = format!("job {} on {}, most recent call last\n", job.job, job.node);
    for Merged { seats, main, frames } in merge(job, all_threads) {
        let thread = if main { "" } else { ", another thread" };
        let _ = writeln!(text, "\n{}{thread}:", numbers("seat", &seats));
        for frame in frames {
            let _ = writeln!(text, "  {frame}");
        }
    }
    for worker in &job.workers {
        if let Err(why) = &worker.threads {
            let _ =
                writeln!(text, "\nseat {} (pid {}) has no stack: {why}", worker.seat, worker.pid);
        }
    }
    text
}

fn to_json(job: &JobStacks, all_threads: bool) -> serde_json::Value {
    let stack =
        |m: Merged<'_>| json!({ "seats": m.seats, "main_thread": m.main, "frames": m.frames });
    let stacks: Vec<_> = merge(job, all_threads).into_iter().map(stack).collect();
    let workers: Vec<_> = job
        .workers
        .iter()
        .map(|w| json!({ "seat": w.seat, "pid": w.pid, "error": w.threads.as_ref().err() }))
        .collect();
    json!({ "job": job.job, "node": job.node, "workers": workers, "stacks": stacks })
}
