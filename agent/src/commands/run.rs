//! `reknit run`: check the call, split into keeper and runner, and run the job.

use clap::ArgMatches;
use reknit_base::error::Error;
use reknit_config::RunConfig;
use reknit_node::runner::keeper::{self, Side};
use reknit_node::runner::{self, Job};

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
