//! What can be wrong with a node, as opposed to one of its workers.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    System,
    KernelLog,
    Cgroup,
    Nvml,
    #[serde(rename = "infiniband")]
    InfiniBand,
    Probe,
    /// The node check, alone or in a pair.
    Check,
    Drill,
}

impl Source {
    pub const ALL: [Self; 8] = [
        Self::System,
        Self::KernelLog,
        Self::Cgroup,
        Self::Nvml,
        Self::InfiniBand,
        Self::Probe,
        Self::Check,
        Self::Drill,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::KernelLog => "kernel_log",
            Self::Cgroup => "cgroup",
            Self::Nvml => "nvml",
            Self::InfiniBand => "infiniband",
            Self::Probe => "probe",
            Self::Check => "check",
            Self::Drill => "drill",
        }
    }
}

/// What would mend a health issue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Need {
    /// Someone should look at it. Training may go on.
    Look,
    NewProcess,
    /// The node should train no more until it has passed its check.
    Quarantine,
    Reset,
    Reboot,
}

impl Need {
    pub const ALL: [Self; 5] =
        [Self::Look, Self::NewProcess, Self::Quarantine, Self::Reset, Self::Reboot];

    pub fn name(self) -> &'static str {
        match self {
            Self::Look => "look",
            Self::NewProcess => "new_process",
            Self::Quarantine => "quarantine",
            Self::Reset => "reset",
            Self::Reboot => "reboot",
        }
    }

    /// Whether a node with this need fails its check.
    pub fn bars_the_node(self) -> bool {
        self >= Self::Quarantine
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HealthIssue {
    pub source: Source,
    pub need: Need,
    pub message: String,
    pub xid: Option<u32>,
    /// The process that it hit, where the source says.
    pub pid: Option<u32>,
}

impl HealthIssue {
    /// The most characters of a message.
    const MAX_MESSAGE: usize = 400;

    pub fn new(source: Source, need: Need, message: &str) -> Self {
        let message = message.trim().chars().take(Self::MAX_MESSAGE).collect();
        Self { source, need, message, xid: None, pid: None }
    }
}

impl fmt::Display for HealthIssue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
