//! The settings of `reknit rehearse`: those of `reknit run`, less all that reaches out of a trial.

use std::path::Path;

use clap::{Arg, Command, value_parser};
use reknit_protocol::{Action, Overrides};

use crate::{EventFile, Logs, NodeConfig, RunConfig, run_command};

pub const REHEARSED_STEPS: u64 = 30;

pub fn rehearse_command() -> Command {
    let steps = Arg::new("rehearse-steps")
        .long("steps")
        .value_name("N")
        .value_parser(value_parser!(u64).range(2..=1000))
        .help(format!(
            "How many steps each trial runs, from 2 to 1000 [default: {REHEARSED_STEPS}]"
        ))
        .help_heading("Rehearsal");
    run_command()
        .name("rehearse")
        .about("Run a script's first steps with and without a kill, and compare the state")
        .override_usage("reknit rehearse [OPTIONS] SCRIPT [ARGS]...")
        .after_help(
            "It takes the flags of `reknit run`, and runs --nproc-per-node workers on this node. It \
             exits with 0, or with 1 for a difference.\n\n\
             Example:\n  reknit rehearse --nproc-per-node 3 train.py --lr 3e-4",
        )
        .arg(steps)
}

impl RunConfig {
    /// A trial runs alone on this node, and writes only to `folder`. With an `action`, that is the
    /// answer to its fault. With none the job's own policy holds, and tells what it would answer.
    pub fn for_a_trial(self, folder: &Path, action: Option<Action>) -> Self {
        let (rules, overrides) = match action {
            None => (self.node.rules, self.overrides),
            on_failure => (
                Default::default(),
                Overrides { on_failure, max_restarts: Some(2), ..self.overrides },
            ),
        };
        Self {
            job: None,
            rendezvous: None,
            agent: None,
            file: None,
            node: NodeConfig { rules, health: self.node.health, ..NodeConfig::default() },
            master_addr: "127.0.0.1".into(),
            master_port: 0,
            overrides,
            events: Some(EventFile { path: folder.join("events.jsonl"), max_size: None, keep: 1 }),
            logs: Logs::default(),
            is_rehearsal: true,
            ..self
        }
    }
}
