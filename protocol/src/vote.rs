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

/// The ballot of one rank, or those of consecutive ranks added up. Ranks count from the first of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ballot {
    pub(crate) voters: u32,
    pub(crate) round: Round,
    /// The first rank that votes on another round.
    pub(crate) dissent: Option<(Rank, Round)>,
    /// The planned change that all of them know of.
    pub(crate) planned: Option<Epoch>,
    pub(crate) tally: Tally,
}

impl Ballot {
    /// `sums` is the voter's part of `step.means`, and `facts` what must be equal on all voters.
    pub fn new(round: Round, planned: Option<Epoch>, sums: Sums, facts: Vec<u8>) -> Self {
        let tally = Tally { sums, facts: vec![(Rank(0), facts)] };
        Self { voters: 1, round, dissent: None, planned, tally }
    }

    /// Adds the ballot of the ranks that come next.
    pub fn and(mut self, next: Self) -> Self {
        let voters = self.voters;
        let behind = |Rank(rank)| Rank(rank.saturating_add(voters));
        let theirs = (next.round != self.round).then_some((Rank(0), next.round)).or(next.dissent);
        self.dissent = self.dissent.or(theirs.map(|(rank, round)| (behind(rank), round)));
        self.planned = self.planned.filter(|_| self.planned == next.planned);
        self.voters = voters.saturating_add(next.voters);
        let Tally { sums, facts } = &mut self.tally;
        for (name, (sum, count)) in next.tally.sums {
            let total = sums.entry(name).or_default();
            *total = (total.0 + sum, total.1.saturating_add(count));
        }
        for (rank, theirs) in next.tally.facts {
            if facts.len() < 2 && facts.iter().all(|(_, first)| *first != theirs) {
                facts.push((behind(rank), theirs));
            }
        }
        self
    }
}

/// For each name, a sum over shards and their number.
pub type Sums = BTreeMap<String, (f64, u64)>;

/// What the ballots of a vote come to. Its size does not grow with the number of voters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// Added up over each node's ranks in order, and then along the tree of nodes.
    pub sums: Sums,
    /// Rank 0's, and those of the first rank that differs, if any does.
    pub facts: Vec<(Rank, Vec<u8>)>,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ballots_come_to_the_same_however_they_are_grouped() {
        for seed in 0..1u32 << 12 {
            let bit = |rank: u32, which: u32| seed >> (rank * 3 + which) & 1;
            let [a, b, c, d] = [0, 1, 2, 3].map(|rank| {
                let (round, planned) =
                    (bit(rank, 0).into(), (bit(rank, 1) == 0).then_some(Epoch(1)));
                let sums = [(format!("m{}", rank % 2), (rank.into(), 1))].into();
                Ballot::new(Round::Step(round), planned, sums, vec![bit(rank, 2) as u8])
            });
            let in_pairs = a.clone().and(b.clone()).and(c.clone().and(d.clone()));
            let differs = |which| (1..4).find(|&rank| bit(rank, which) != bit(0, which)).map(Rank);
            assert_eq!(in_pairs.dissent.as_ref().map(|it| it.0), differs(0));
            assert_eq!(in_pairs.tally.facts.get(1).map(|it| it.0), differs(2));
            assert_eq!(in_pairs, a.and(b).and(c).and(d));
        }
    }
}
