//! A cause as the event log has it, and the way back.

use std::time::Duration;

use reknit_protocol::{Cause, Hang, HangKind, HealthIssue, Loss, Need, Raised, Signal, Source};
use serde::{Deserialize, Serialize};

use super::milliseconds;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CauseFields {
    #[serde(rename = "cause")]
    pub name: String,
    #[serde(default)]
    pub message: String,
    signal: Option<String>,
    code: Option<i32>,
    #[serde(flatten)]
    details: Option<Details>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Details {
    Hung {
        hang: HangKind,
        after_ms: f64,
        section: Option<String>,
        last_call: Option<String>,
        waiters: u32,
        stack: Vec<String>,
    },
    Slow {
        computing_ms: f64,
        usual_ms: f64,
    },
    Unhealthy {
        source: Source,
        needs: Need,
        xid: Option<u32>,
    },
    Corrupt {
        tensor: String,
        tainted: (u64, u64),
    },
}

impl From<&Cause> for CauseFields {
    fn from(cause: &Cause) -> Self {
        let (name, message) = (cause.name().into(), cause.to_string());
        let mut fields = Self { name, message, signal: None, code: None, details: None };
        match cause.clone() {
            Cause::Killed { signal } => fields.signal = Some(signal.to_string()),
            Cause::Exited { code, .. } => fields.code = Some(code),
            Cause::Hung(hang) => {
                let Hang { kind, after, part, last_call, waiters, stack, .. } = *hang;
                let (after_ms, section) = (milliseconds(after), part.name().map(String::from));
                fields.details = Some(Details::Hung {
                    hang: kind,
                    after_ms,
                    section,
                    last_call,
                    waiters,
                    stack,
                });
            }
            Cause::Slow { computing, usual } => {
                let (computing_ms, usual_ms) = (milliseconds(computing), milliseconds(usual));
                fields.details = Some(Details::Slow { computing_ms, usual_ms });
            }
            Cause::Unhealthy(HealthIssue { source, need, xid, .. }) => {
                fields.details = Some(Details::Unhealthy { source, needs: need, xid })
            }
            Cause::Corrupt { tensor, tainted } => {
                fields.details = Some(Details::Corrupt { tensor, tainted })
            }
            _ => {}
        }
        fields
    }
}

impl CauseFields {
    pub fn stack(&self) -> &[String] {
        if let Some(Details::Hung { stack, .. }) = &self.details { stack } else { &[] }
    }

    /// All that a rule can match. Format 1 has an exception, a section, a reason and the kind of a
    /// node's loss only in `message`, so those are taken from there.
    pub fn to_cause(&self) -> Option<Cause> {
        let message = self.message.as_str();
        let reason = || message.split_once(": ").map_or(message, |(_, it)| it).to_owned();
        let time = |ms: f64| Duration::try_from_secs_f64(ms / 1000.0).unwrap_or_default();
        let signal = (1..=64).map(Signal).find(|it| Some(it.to_string()) == self.signal);
        let raised = |error: &str| Raised { error: error.into(), place: String::new() };
        let losses = [Loss::Drained, Loss::Silent, Loss::Deposed, Loss::Missing, Loss::Rebooting];
        let loss = losses.into_iter().find(|loss| message.ends_with(&loss.to_string()));
        let detailed = self.details.clone().map(|details| match details {
            Details::Hung { hang, after_ms, .. } => {
                Cause::Hung(Box::new(Hang::of(hang, time(after_ms))))
            }
            Details::Slow { computing_ms, usual_ms } => {
                Cause::Slow { computing: time(computing_ms), usual: time(usual_ms) }
            }
            Details::Unhealthy { source, needs, xid } => {
                Cause::Unhealthy(HealthIssue { xid, ..HealthIssue::new(source, needs, &reason()) })
            }
            Details::Corrupt { tensor, tainted } => Cause::Corrupt { tensor, tainted },
        });
        let if_known = [
            detailed,
            signal.map(|signal| Cause::Killed { signal }),
            self.code.map(|code| Cause::Exited {
                code,
                raised: message.strip_prefix("raised ").map(raised),
            }),
            message.split('"').nth(1).map(|name| Cause::SectionTimeout { section: name.into() }),
        ];
        let others = [
            Cause::NodeLost(loss.unwrap_or(Loss::Closed)),
            Cause::JoinRefused { reason: reason() },
            Cause::Stranded { reason: reason() },
            Cause::BadInput { message: reason() },
            Cause::Communicator { reason: reason() },
            Cause::OutOfMemory,
            Cause::LeftEarly,
            Cause::Abandoned,
            Cause::Unresponsive,
            Cause::JoinTimeout,
        ];
        if_known.into_iter().flatten().chain(others).find(|cause| cause.name() == self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cause_comes_back_from_its_json() {
        let (text, second) = (|| "a: b".to_owned(), Duration::from_secs(1));
        let causes = [
            Cause::Killed { signal: Signal::KILL },
            Cause::OutOfMemory,
            Cause::Exited { code: 1, raised: Some(Raised { error: text(), place: String::new() }) },
            Cause::LeftEarly,
            Cause::Abandoned,
            Cause::Unresponsive,
            Cause::SectionTimeout { section: text() },
            Cause::JoinTimeout,
            Cause::JoinRefused { reason: text() },
            Cause::Stranded { reason: text() },
            Cause::NodeLost(Loss::Silent),
            Cause::BadInput { message: text() },
            Cause::Hung(Box::new(Hang::of(HangKind::Busy, second))),
            Cause::Slow { computing: second * 2, usual: second },
            Cause::Unhealthy(HealthIssue::new(Source::InfiniBand, Need::NewProcess, &text())),
            Cause::Corrupt { tensor: text(), tainted: (3, 4) },
            Cause::Communicator { reason: text() },
        ];
        assert_eq!(causes.each_ref().map(Cause::name), Cause::NAMES);
        for cause in causes {
            let json = serde_json::to_string(&CauseFields::from(&cause)).unwrap();
            assert_eq!(serde_json::from_str::<CauseFields>(&json).unwrap().to_cause(), Some(cause));
        }
    }
}
