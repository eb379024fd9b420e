//! `reknit drill`: show the likely effect, ask, break the job, and give the verdict.

use std::io::{IsTerminal, Write};

use clap::ArgMatches;
use reknit_base::console::{one_line, write_now};
use reknit_base::error::{Doing, Error, INTERRUPTED};
use reknit_config::DrillConfig;
use reknit_tools::drill::Conductor;
use tokio::signal::unix::{SignalKind, signal};

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let config = DrillConfig::load(flags)?;
    // With --json, standard output is the program's.
    let show = |line: &str| {
        if config.json {
            write_now(&one_line(line))
        } else {
            super::print(&(one_line(line) + "\n"))
        }
    };
    super::block_on(async {
        let mut conductor = Conductor::new(&config, &show).await?;
        let (preview, ends_the_job) = conductor.preview().await?;
        if config.is_dry && config.json {
            super::print(&format!("{preview}\n"));
        }
        if ends_the_job && !config.is_forced {
            return Err(Error::WrongCall(
                "this drill would end the job; to run it all the same, give --force".into(),
            ));
        } else if config.is_dry {
            return Ok(0);
        } else if config.asks {
            confirm()?;
        }
        let unwritable = |error| Error::WrongCall(format!("--junit: cannot write there: {error}"));
        let mut junit =
            config.junit.as_ref().map(std::fs::File::create).transpose().map_err(unwritable)?;
        let mut interrupt = signal(SignalKind::interrupt()).doing("handle signals")?;
        let mut terminate = signal(SignalKind::terminate()).doing("handle signals")?;
        let ran = tokio::select! {
            ran = conductor.run() => Some(ran.err()),
            _ = interrupt.recv() => None,
            _ = terminate.recv() => None,
        };
        let verdict = conductor
            .conclude(ran.clone().unwrap_or(Some("the drill was interrupted".into())))
            .await;
        verdict.lines().iter().for_each(|line| show(line));
        if config.json {
            super::print(&format!("{}\n", verdict.to_json()));
        }
        junit
            .as_mut()
            .map(|file| file.write_all(verdict.to_junit().as_bytes()))
            .transpose()
            .map_err(unwritable)?;
        Ok(if ran.is_none() { INTERRUPTED } else { u8::from(!verdict.has_passed()) })
    })
}

fn confirm() -> Result<(), Error> {
    if !std::io::stdin().is_terminal() {
        return Err(Error::WrongCall(
            "there is no terminal to ask in; give --yes to go ahead".into(),
        ));
    }
    let mut answer = String::new();
    let _ = std::io::stderr().write_all(b"Go ahead? [y/N] ");
    std::io::stdin().read_line(&mut answer).doing("read the answer")?;
    let agrees = ["y", "yes"].contains(&answer.trim().to_lowercase().as_str());
    agrees
        .then_some(())
        .ok_or_else(|| Error::Failed("the drill is called off, and nothing was touched".into()))
}
