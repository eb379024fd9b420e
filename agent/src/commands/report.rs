//! `reknit report`: one HTML page from an event log.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, value_parser};
use reknit_base::console::write_now;
use reknit_base::error::Error;
use reknit_events::count;
use reknit_tools::report::{self, Story};

pub fn command() -> Command {
    let path =
        |name: &'static str| Arg::new(name).value_name("FILE").value_parser(value_parser!(PathBuf));
    Command::new("report")
        .about("Write one HTML page from an event log: timelines, goodput, recoveries and causes")
        .arg(
            path("log")
                .required(true)
                .help("What --events has written on one node. Its rotated parts are read too"),
        )
        .arg(
            path("output")
                .long("output")
                .short('o')
                .default_value("report.html")
                .help("Where the page goes; - for standard output"),
        )
        .arg(
            Arg::new("run")
                .long("run")
                .value_name("N")
                .value_parser(reknit_config::count)
                .help("Which of the log's runs, from 1 [default: the last]"),
        )
        .after_help("Example:\n  reknit report events.jsonl -o report.html")
}

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let [log, output] =
        ["log", "output"].map(|name| flags.get_one::<PathBuf>(name).cloned().unwrap_or_default());
    if output.canonicalize().is_ok_and(|output| log.canonicalize().is_ok_and(|log| log == output)) {
        return Err(Error::WrongCall("--output is the event log itself; give another file".into()));
    }
    let story = Story::read(&log, flags.get_one("run").copied())?;
    let page = report::page(&story);
    if output.as_os_str() == "-" {
        super::print(&page);
        return Ok(0);
    }
    std::fs::write(&output, page).map_err(|error| {
        Error::WrongCall(format!("--output: cannot write to {}: {error}", output.display()))
    })?;
    let faults = count(story.faults.len() as u32, "fault");
    let goodput = story.goodput().map(|it| format!("a goodput of {:.1}%", it * 100.0));
    let goodput = goodput.unwrap_or_else(|| "an unknown goodput".into());
    let ((run, runs), output) = (story.run, output.display());
    let others = if runs > 1 {
        format!("; it is run {run} of {runs}, and --run picks another")
    } else {
        String::new()
    };
    write_now(&format!("wrote {output}, with {faults} and {goodput}{others}"));
    Ok(0)
}
