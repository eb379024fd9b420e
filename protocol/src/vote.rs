//! The commit vote: what each worker casts, and what stands once every ballot is seen.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Epoch, Rank};

/// What a vote commits. All members go through the same rounds in the same order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Round {
    /// Set-up is over and the state is equal everywhere. The loop begins at this step.
    Open(u64),
    Step(u64),
    /// A named `job.run`.
    Run(String),
    /// Every member stands at a step's edge, and none is leaving the loop.
    Edge,
    /// Every joiner of a new plan has its state.
    Enter,
    /// The loop is over; `early` if the script left it before its last step.
    Close {
        early: bool,
    },
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Open(step) => write!(f, "begins its loop at step {step}"),
            Self::Step(step) => write!(f, "commits step {step}"),
            Self::Run(name) => write!(f, "ends job.run({name:?})"),
            Self::Edge | Self::Enter => write!(f, "is about to begin a step"),
            Self::Close { early: true } => write!(f, "leaves its loop early"),
            Self::Close { early: false } => write!(f, "ends its loop"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ballot {
    pub round: Round,
    /// The planned change that the voter knows of.
    pub planned: Option<Epoch>,
    /// The voter's part of `step.means`.
    pub sums: Sums,
    /// What must be equal on all voters, in the shim's own form.
    pub facts: Vec<u8>,
}

/// For each name, a sum over shards and their number.
pub type Sums = BTreeMap<String, (f64, u64)>;

/// What the ballots of a vote come to. Its size does not grow with the number of voters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// Added up in rank order.
    pub sums: Sums,
    /// Rank 0's, and those of the first rank that differs, if any does.
    pub facts: Vec<(Rank, Vec<u8>)>,
}

impl Tally {
    pub fn of(ballots: Vec<Ballot>) -> Self {
        let mut tally = Self::default();
        for (rank, Ballot { sums, facts, .. }) in ballots.into_iter().enumerate() {
            for (name, (sum, count)) in sums {
                let total = tally.sums.entry(name).or_default();
                *total = (total.0 + sum, total.1.saturating_add(count));
            }
            if tally.facts.len() < 2 && tally.facts.iter().all(|(_, first)| *first != facts) {
                tally.facts.push((Rank(rank as u32), facts));
            }
        }
        tally
    }
}

/// A vote that passed. It holds all that a worker needs to act as if it had seen the ballots.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    /// How many votes have passed since the workers started, this one included.
    pub number: u64,
    /// The index of the step that comes next.
    pub next_step: u64,
    pub round: Round,
    /// The planned change that every ballot carried.
    pub planned: Option<Epoch>,
    pub tally: Tally,
}

impl Commit {
    /// Stands for the newest where no worker has lived to tell of one.
    pub fn unknown() -> Self {
        Self {
            number: 0,
            next_step: 0,
            round: Round::Enter,
            planned: None,
            tally: Tally::default(),
        }
    }
}
