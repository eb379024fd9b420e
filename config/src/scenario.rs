//! A drill's faults and expectations, and the YAML file that holds them.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use reknit_protocol::Action;
use serde::{Deserialize, Serialize};

use crate::records::{Field, Form, Record, Spot, records};
use crate::tree::Tree;
use crate::{Error, file, values};

/// With their repeats.
const MAX_FAULTS: u32 = 1000;
const LONGEST_FAULT: Duration = Duration::from_secs(3600);
pub(crate) const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultKind {
    Kill,
    Freeze,
    Slow,
    Partition,
    Reboot,
    AgentCrash,
    BitFlip,
}

impl FaultKind {
    pub const ALL: [Self; 7] = [
        Self::Kill,
        Self::Freeze,
        Self::Slow,
        Self::Partition,
        Self::Reboot,
        Self::AgentCrash,
        Self::BitFlip,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "kill",
            Self::Freeze => "freeze",
            Self::Slow => "slow",
            Self::Partition => "partition",
            Self::Reboot => "reboot",
            Self::AgentCrash => "agent-crash",
            Self::BitFlip => "bit-flip",
        }
    }

    /// Whether it hits a whole node, also where a rank is named.
    pub fn is_for_a_node(self) -> bool {
        matches!(self, Self::Partition | Self::Reboot | Self::AgentCrash)
    }

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        values::choice("fault", text, &Self::ALL, Self::name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Rank(u32),
    RandomRank,
    Node(String),
    Leader,
    RandomNode,
}

impl Target {
    pub(crate) fn rank(text: &str) -> Result<Self, String> {
        let random = text.eq_ignore_ascii_case("random").then_some(Self::RandomRank);
        let rank = text.parse().ok().map(Self::Rank).or(random);
        rank.ok_or_else(|| format!("`{text}` is neither a rank's number nor `random`"))
    }

    pub(crate) fn node(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "random" => Ok(Self::RandomNode),
            "leader" => Ok(Self::Leader),
            _ => values::name(text).map(Self::Node),
        }
    }
}

/// One entry of `faults`.
#[derive(Clone, Debug, PartialEq)]
pub struct Blow {
    /// Each time, one of them is drawn.
    pub kinds: Vec<FaultKind>,
    pub target: Target,
    /// From the drill's start. With none, it waits until the job has settled.
    pub at: Option<Duration>,
    pub lasts: Option<Duration>,
    pub factor: Option<f64>,
    pub times: u32,
    /// The pause before each repeat. With none, each waits until the job has settled.
    pub every: Option<RangeInclusive<Duration>>,
}

impl Blow {
    /// The key that does not fit its kinds, and why.
    pub(crate) fn misfit(&self) -> Option<(&'static str, &'static str)> {
        use FaultKind::{Freeze, Partition, Slow};
        let can_last = self.kinds.iter().any(|kind| matches!(kind, Freeze | Slow | Partition));
        if self.lasts.is_some() && !can_last {
            Some(("for", "only freeze, slow and partition last for a time; leave it out"))
        } else if self.factor.is_some() && !self.kinds.contains(&Slow) {
            Some(("factor", "only slow has a factor; leave it out"))
        } else {
            let is_idle = self.every.is_some() && self.times == 1;
            is_idle.then_some(("every", "the fault comes only once; give `times` too"))
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Ranks(u32),
    /// As many ranks as before the drill.
    Same,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Expectations {
    /// Every action must be among these. A none allows that there is no action at all.
    pub actions: Vec<Option<Action>>,
    pub longest_stall: Option<Duration>,
    pub steps_lost: Option<u32>,
    pub final_size: Option<Size>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    pub name: String,
    pub seed: Option<u32>,
    /// How long the job may take to settle, each time that it is waited for.
    pub timeout: Duration,
    pub faults: Vec<Blow>,
    pub expect: Expectations,
}

pub(crate) fn action(text: &str) -> Result<Option<Action>, String> {
    let all: Vec<_> = Action::OF_RULES.into_iter().map(Some).chain([None]).collect();
    values::choice("action", text, &all, |action| action.map_or("none", Action::name))
}

pub(crate) fn size(text: &str) -> Result<Size, String> {
    let same = text.eq_ignore_ascii_case("same").then_some(Size::Same);
    let size = values::count(text).ok().map(Size::Ranks).or(same);
    size.ok_or_else(|| format!("`{text}` is neither a number of ranks nor `same`"))
}

pub(crate) fn length(text: &str) -> Result<Duration, String> {
    let length = Some(values::interval(text)?).filter(|&time| time <= LONGEST_FAULT);
    length.ok_or_else(|| "a fault lasts for 1h at most".into())
}

pub(crate) fn factor(text: &str) -> Result<f64, String> {
    let factor = text.parse().ok().filter(|factor| (1.5..=50.0).contains(factor));
    factor.ok_or_else(|| format!("`{text}` is not a number from 1.5 to 50"))
}

fn pauses(text: &str) -> Result<RangeInclusive<Duration>, String> {
    let (least, most) = text.split_once("..").unwrap_or((text, text));
    let range = values::duration(least.trim())?..=values::duration(most.trim())?;
    if range.is_empty() {
        Err("put the shorter time first, as in 5s..20s".into())
    } else {
        Ok(range)
    }
}

fn fields<const N: usize>(keys: [&'static str; N]) -> [Field; N] {
    keys.map(|key| Field::one(key, Form::Text, ""))
}

pub(crate) fn read(path: &Path) -> Result<Scenario, Error> {
    let mut scenario = file::read_yaml(path, "drill's file", scenario)?;
    if scenario.name.is_empty() {
        scenario.name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    }
    Ok(scenario)
}

fn scenario(tree: &Tree, top: &Spot<'_>) -> Result<Scenario, Error> {
    let form =
        "a drill has a list of `faults`, each as `- fault: kill` with a `rank` or a `node` below";
    let keys = fields(["name", "seed", "timeout", "faults", "expect"]);
    let drill = Record::new(tree, top.clone(), ("", form), &keys)?;
    let (list, spot) = drill.inner("faults").ok_or_else(|| top.refuse(form))?;
    let keys = fields(["fault", "rank", "node", "at", "for", "factor", "times", "every"]);
    let faults = records(list, &spot, ("fault", MAX_FAULTS as usize), &keys)?;
    let faults: Vec<Blow> = faults.iter().map(blow).collect::<Result<_, _>>()?;
    match faults.iter().map(|blow| u64::from(blow.times)).sum::<u64>() {
        0 => return Err(spot.refuse(form)),
        count if count > MAX_FAULTS.into() => {
            return Err(
                spot.refuse(format!("a drill has {MAX_FAULTS} faults at most, with their repeats"))
            );
        }
        _ => {}
    }
    let expect = drill.inner("expect").filter(|(tree, _)| tree.text() != Some(""));
    Ok(Scenario {
        name: drill.get("name", values::name)?.unwrap_or_default(),
        seed: drill.get("seed", values::number)?,
        timeout: drill.get("timeout", values::interval)?.unwrap_or(TIMEOUT),
        faults,
        expect: expect.map(expectations).transpose()?.unwrap_or_default(),
    })
}

fn blow(record: &Record<'_>) -> Result<Blow, Error> {
    let target = match (record.get("rank", Target::rank)?, record.get("node", Target::node)?) {
        (Some(target), None) | (None, Some(target)) => target,
        _ => {
            return Err(
                record.refuse("node", "a fault hits a `rank` or a `node`; give one of the two")
            );
        }
    };
    let blow = Blow {
        kinds: record.list("fault", FaultKind::parse)?,
        target,
        at: record.get("at", values::duration)?,
        lasts: record.get("for", length)?,
        factor: record.get("factor", factor)?,
        times: record.get("times", values::count)?.unwrap_or(1),
        every: record.get("every", pauses)?,
    };
    match blow.misfit() {
        _ if blow.kinds.is_empty() => Err(record.refuse("fault", "say which, as in `fault: kill`")),
        Some((key, problem)) => Err(record.refuse(key, problem)),
        None => Ok(blow),
    }
}

fn expectations((tree, spot): (&Tree, Spot<'_>)) -> Result<Expectations, Error> {
    let keys = fields(["action", "longest_stall", "steps_lost", "final_size"]);
    let form = "under `expect`, indent lines such as `action: auto`";
    let record = Record::new(tree, spot, ("", form), &keys)?;
    Ok(Expectations {
        actions: record.list("action", action)?,
        longest_stall: record.get("longest_stall", values::duration)?,
        steps_lost: record.get("steps_lost", values::number)?,
        final_size: record.get("final_size", size)?,
    })
}
