//! The policy as people write it: ordered rules, and the limits that hold for all of them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use regex::{Regex, RegexBuilder};
use reknit_protocol::{Action, Cause, Signal};

use crate::Tag;

const HOUR: Duration = Duration::from_secs(3600);

/// A number of ranks or nodes, or a part of all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Count(u32),
    Percent(f64),
}

impl Amount {
    /// A part is rounded up.
    pub fn of(self, whole: u32) -> u32 {
        self.exactly(whole).ceil() as u32
    }

    pub(crate) fn exactly(self, whole: u32) -> f64 {
        match self {
            Self::Count(count) => count.into(),
            Self::Percent(percent) => f64::from(whole) * percent / 100.0,
        }
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => count.fmt(f),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

/// A regular expression, whose search takes time in proportion to the text.
#[derive(Clone)]
pub struct Pattern(Regex);

impl Pattern {
    const MAX_COMPILED_BYTES: usize = 1 << 20;

    pub fn new(text: &str) -> Result<Self, String> {
        let built =
            RegexBuilder::new(text).multi_line(true).size_limit(Self::MAX_COMPILED_BYTES).build();
        built.map(Self).map_err(|error| {
            let error = error.to_string();
            error.lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
        })
    }

    pub(crate) fn is_in(&self, text: &str) -> bool {
        self.0.is_match(text)
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.0)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

/// A rule matches where all of its conditions hold. A list holds where any of its items does.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    pub causes: Vec<Tag>,
    pub exit_codes: Vec<i32>,
    pub signals: Vec<Signal>,
    pub xids: Vec<u32>,
    pub log: Option<Pattern>,
    /// The least number of such faults on one node `within` that time, with the present one.
    pub repeats: u32,
    pub within: Duration,
    pub min_spares: Option<u32>,
    pub max_spares: Option<u32>,
    /// The ranks that could go on.
    pub min_remaining: Option<Amount>,
    pub max_remaining: Option<Amount>,
    /// Each further repeat takes the next, and the last stays. Never empty.
    pub actions: Vec<Action>,
    /// How often it may act within its time, in the whole job.
    pub budget: Option<u32>,
    /// It doubles with each further repeat.
    pub backoff: Duration,
    pub max_backoff: Duration,
    pub is_built_in: bool,
}

impl Rule {
    pub fn new(name: &str, actions: Vec<Action>) -> Self {
        Self {
            name: name.to_owned(),
            causes: Vec::new(),
            exit_codes: Vec::new(),
            signals: Vec::new(),
            xids: Vec::new(),
            log: None,
            repeats: 1,
            within: HOUR,
            min_spares: None,
            max_spares: None,
            min_remaining: None,
            max_remaining: None,
            actions,
            budget: None,
            backoff: Duration::ZERO,
            max_backoff: Duration::from_secs(300),
            is_built_in: false,
        }
    }

    /// Those that follow the user's. What none matches is left to `--on-failure`.
    pub fn built_in() -> Vec<Self> {
        use Action::{GiveUp, Quarantine, Reboot, Report};
        let rule = |name, causes: &[Tag], actions: &[Action]| Self {
            causes: causes.to_vec(),
            is_built_in: true,
            ..Self::new(name, actions.to_vec())
        };
        let faults_of_a_node = [
            Tag::Crashed,
            Tag::Frozen,
            Tag::Unresponsive,
            Tag::DeviceError,
            Tag::NeedsNewProcess,
            Tag::Corrupt,
        ];
        vec![
            rule("warning", &[Tag::Slow, Tag::NeedsLook], &[Report]),
            rule(
                "broken device",
                &[Tag::NeedsReset, Tag::NeedsReboot],
                &[Reboot, Quarantine, GiveUp],
            ),
            rule("unfit node", &[Tag::NeedsQuarantine], &[Quarantine]),
            Self {
                repeats: 3,
                ..rule("repeat offender", &faults_of_a_node, &[Reboot, Quarantine, GiveUp])
            },
            rule("repaired in place", &[Tag::Corrupt], &[Report]),
        ]
    }

    /// The first of its conditions on the fault itself that does not hold.
    pub(crate) fn misfit(&self, cause: &Cause, output: &str) -> Option<Misfit> {
        fn lacks<T: PartialEq>(wanted: &[T], found: Option<T>) -> bool {
            !wanted.is_empty() && found.is_none_or(|found| !wanted.contains(&found))
        }
        let (code, signal, xid) = match cause {
            Cause::Exited { code, .. } => (Some(*code), None, None),
            Cause::Killed { signal } => (None, Some(*signal), None),
            Cause::Unhealthy(health_issue) => (None, None, health_issue.xid),
            _ => (None, None, None),
        };
        let is_logged = |log: &Pattern| log.is_in(output) || log.is_in(&cause.to_string());
        if !self.causes.is_empty() && !self.causes.iter().any(|tag| tag.fits(cause)) {
            Some(Misfit::Cause)
        } else if lacks(&self.exit_codes, code) {
            Some(Misfit::ExitCode)
        } else if lacks(&self.signals, signal) {
            Some(Misfit::Signal)
        } else if lacks(&self.xids, xid) {
            Some(Misfit::Xid)
        } else {
            self.log.as_ref().filter(|log| !is_logged(log)).map(|_| Misfit::Log)
        }
    }

    /// Whether it asks for a straggler or a health issue, and not merely for any fault.
    pub(crate) fn is_about_symptoms(&self) -> bool {
        !self.causes.is_empty() || !self.xids.is_empty() || self.log.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Misfit {
    Cause,
    ExitCode,
    Signal,
    Xid,
    Log,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rulebook {
    /// The user's, and then the built-in ones.
    pub rules: Arc<[Rule]>,
    pub min_ranks: Amount,
    pub max_reboots_at_once: Amount,
    pub may_scale_in: bool,
    pub may_reboot: bool,
    /// A straggler computes this many times as long as its peers, for this long.
    pub straggler_ratio: f64,
    pub straggler_window: Duration,
}

impl Rulebook {
    pub fn with(rules: Vec<Rule>) -> Self {
        Self {
            rules: rules.into_iter().chain(Rule::built_in()).collect(),
            min_ranks: Amount::Count(1),
            max_reboots_at_once: Amount::Percent(25.0),
            may_scale_in: true,
            may_reboot: true,
            straggler_ratio: 1.5,
            straggler_window: Duration::from_secs(30),
        }
    }
}

impl Default for Rulebook {
    fn default() -> Self {
        Self::with(Vec::new())
    }
}
