//! `reknit rehearse`: the command runs itself again for each trial, and is then `reknit run`.

use clap::ArgMatches;
use reknit_base::error::{Doing, Error, INTERRUPTED};
use reknit_config::{REHEARSED_STEPS, RunConfig};
use reknit_protocol::wire::REHEARSAL_VARIABLE;
use reknit_tools::rehearsal::{Orders, rehearse};
use tokio::signal::unix::{SignalKind, signal};

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let config = RunConfig::load(flags, &super::variable)?;
    if let Some(orders) = super::variable(REHEARSAL_VARIABLE) {
        let Orders { folder, action, .. } =
            serde_json::from_str(&orders).doing("read a trial's orders")?;
        return super::run::launch(config.for_a_trial(&folder, action));
    }
    if config.rendezvous.is_some() {
        let line = "a rehearsal runs on this node alone, with --nproc-per-node workers\n";
        super::print(line);
    }
    let steps = flags.get_one("rehearse-steps").copied().unwrap_or(REHEARSED_STEPS);
    let folder = tempfile::Builder::new().prefix("reknit-rehearsal-").tempdir();
    let folder = folder.doing("make a folder for the trials (TMPDIR chooses the place)")?;
    super::block_on(async {
        let mut interrupt = signal(SignalKind::interrupt()).doing("handle signals")?;
        let mut terminate = signal(SignalKind::terminate()).doing("handle signals")?;
        let show = |line: &str| super::print(&format!("{line}\n"));
        tokio::select! {
            code = rehearse(folder.path(), steps, &show) => code,
            _ = interrupt.recv() => Ok(INTERRUPTED),
            _ = terminate.recv() => Ok(INTERRUPTED),
        }
    })
}
