//! `reknit run`: check the call, split into keeper and runner, and run the job.

use clap::ArgMatches;
use reknit_config::RunConfig;

use crate::error::Error;
use crate::runner::keeper::{self, Side};
use crate::runner::{self, Job};

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    launch(RunConfig::load(flags, &super::variable)?)
}

pub(super) fn launch(config: RunConfig) -> Result<u8, Error> {
    let job = Job::resolve(config)?;
    match keeper::split(&job)? {
        Side::Keeper(code) => code,
        Side::Runner(lifeline) => super::block_on(runner::run(job, lifeline)),
    }
}
