//! What each of NVIDIA's Xid codes calls for.

use reknit_protocol::{HealthIssue, Need, Source};

const RESET: (Need, &str) = (Need::Reset, "needs a reset of the GPU");
const REBOOT: (Need, &str) = (Need::Reboot, "needs a reboot");

/// None for a code that needs nothing. `detail` says which GPU it is, and what else is known.
pub fn health_issue(
    source: Source,
    code: u32,
    pid: Option<u32>,
    detail: &str,
) -> Option<HealthIssue> {
    let (need, advice) = match code {
        38 | 43 | 63 | 92 | 121 | 137 => return None,
        8
        | 11
        | 13
        | 25
        | 31
        | 32
        | 39..=41
        | 60
        | 68..=72
        | 75..=77
        | 80
        | 85
        | 94
        | 126..=135 => (Need::NewProcess, "needs a new process"),
        46 | 48 | 62 | 64 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => RESET,
        79 => REBOOT,
        154 => match detail.rsplit(" to ").next().unwrap_or_default() {
            action if action.contains("Reboot") => REBOOT,
            action if action.contains("Reset") => RESET,
            _ => (Need::Look, "changes the GPU's recovery action"),
        },
        74 | 144..=150 => (Need::Look, "needs a look at NVLink"),
        _ => (Need::Look, "reknit does not know"),
    };
    let message =
        format!("Xid {code}, which {advice}{}{detail}", if detail.is_empty() { "" } else { ": " });
    Some(HealthIssue { xid: Some(code), pid, ..HealthIssue::new(source, need, &message) })
}
