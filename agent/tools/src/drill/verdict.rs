//! What came of a drill, set against what was expected: as text, JSON and JUnit XML.

use std::fmt;
use std::time::Duration;

use maud::{PreEscaped, html};
use reknit_base::console::one_line;
use reknit_config::{Expectations, Scenario, Size};
use reknit_events::record::Begins;
use reknit_events::{Entry, count, milliseconds};
use reknit_protocol::{Action, Span};
use serde_json::{Value, json};

pub(super) struct Moment {
    pub(super) at: Duration,
    pub(super) kind: String,
    pub(super) text: String,
    pub(super) record: Value,
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:8.3} s  {}", self.at.as_secs_f64(), one_line(&self.text))
    }
}

#[derive(Default)]
pub struct Verdict {
    pub(super) name: String,
    pub(super) job: String,
    pub(super) seed: u32,
    pub(super) expect: Expectations,
    pub(super) timeline: Vec<Moment>,
    pub(super) took: Duration,
    /// Why it went no further.
    pub(super) halt: Option<String>,
    pub(super) has_settled: bool,
    pub(super) has_ended: bool,
    pub(super) has_begun_afresh: bool,
    /// The script has a `reknit.Job`.
    pub(super) has_steps: bool,
    pub(super) size_before: u32,
    pub(super) size_after: Option<u32>,
    pub(super) actions: Vec<Action>,
    pub(super) longest_stall: Duration,
    pub(super) steps_lost: u64,
    /// A fault that no committed step has followed yet, and the step that it hit if that is known.
    pub(super) unrecovered: Option<Option<u64>>,
}

struct Check {
    name: &'static str,
    expected: Option<String>,
    found: String,
    is_met: bool,
}

impl Verdict {
    pub(super) fn new(scenario: &Scenario, job: &str, seed: u32) -> Self {
        Self {
            name: scenario.name.clone(),
            job: job.into(),
            seed,
            expect: scenario.expect.clone(),
            ..Self::default()
        }
    }

    /// `step` is the newest that workers had told of, for a fault that leaves nobody to ask.
    pub(super) fn learn(&mut self, entry: &Entry, step: Option<u64>) {
        match entry {
            Entry::Decision { decision, .. } => self.actions.push(decision.action),
            Entry::Warning(it) => self.actions.extend(it.decision.as_ref().map(|it| it.action)),
            Entry::Fault(fault) if fault.is_felt() => {
                self.unrecovered.get_or_insert(fault.step.or(step));
            }
            Entry::Recovered(stall) | Entry::Grown(stall) => {
                let time = Duration::try_from_secs_f64(stall.stall_ms / 1000.0);
                self.longest_stall = self.longest_stall.max(time.unwrap_or_default());
                let hit = self.unrecovered.take_if(|_| matches!(entry, Entry::Recovered(_)));
                self.steps_lost += hit.flatten().map_or(0, |hit| hit.saturating_sub(stall.step));
            }
            Entry::Plan(plan) => self.has_begun_afresh |= plan.begins == Begins::Afresh,
            Entry::Ended(_) => self.has_ended = true,
            _ => {}
        }
    }

    fn checks(&self) -> Vec<Check> {
        let Expectations { actions, longest_stall, steps_lost, final_size } = &self.expect;
        let allowed: Vec<_> =
            actions.iter().map(|action| action.map_or("none", Action::name)).collect();
        let mut taken: Vec<_> = self.actions.iter().map(|it| it.name()).collect();
        taken.extend(taken.is_empty().then_some("none"));
        taken.dedup();
        let (is_measured, knows_steps) = (self.is_measured(), self.knows_steps_lost());
        let known = |is_known, text: String| if is_known { text } else { "not known".into() };
        let size = final_size
            .map(|size| if let Size::Ranks(ranks) = size { ranks } else { self.size_before });
        let has_stopped = self.has_ended && taken.contains(&"stop") && allowed.contains(&"stop");
        vec![
            Check {
                name: "recovery",
                expected: Some(
                    if has_stopped { "the job stops" } else { "the job goes on" }.into(),
                ),
                found: self.halt.clone().unwrap_or_else(|| "the job goes on".into()),
                is_met: self.has_settled || has_stopped,
            },
            Check {
                name: "action",
                expected: (!allowed.is_empty()).then(|| allowed.join(" or ")),
                found: taken.join(", "),
                is_met: allowed.is_empty() || taken.iter().all(|action| allowed.contains(action)),
            },
            Check {
                name: "longest_stall",
                expected: longest_stall.map(|most| format!("{} at most", Span(most))),
                found: known(is_measured, Span(self.longest_stall).to_string()),
                is_met: longest_stall.is_none_or(|most| is_measured && self.longest_stall <= most),
            },
            Check {
                name: "steps_lost",
                expected: steps_lost.map(|most| format!("{most} at most")),
                found: known(knows_steps, self.steps_lost.to_string()),
                is_met: steps_lost.is_none_or(|most| knows_steps && self.steps_lost <= most.into()),
            },
            Check {
                name: "final_size",
                expected: size.map(|ranks| count(ranks, "rank")),
                found: self.size_after.map_or("not known".into(), |ranks| count(ranks, "rank")),
                is_met: size.is_none() || size == self.size_after,
            },
        ]
    }

    fn is_measured(&self) -> bool {
        self.has_steps && self.unrecovered.is_none()
    }

    /// A leader that dies in a recovery takes the stall's length with it, but survivors lose no step.
    fn knows_steps_lost(&self) -> bool {
        let has_restarted = self.actions.contains(&Action::Restart) || self.has_begun_afresh;
        self.is_measured() || self.has_steps && self.has_settled && !has_restarted
    }

    pub fn has_passed(&self) -> bool {
        self.checks().iter().all(|check| check.is_met)
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |Check { name, expected, found, is_met }: Check| {
            let mark = if !is_met {
                "FAIL"
            } else if expected.is_some() {
                "pass"
            } else {
                ""
            };
            let expected =
                expected.filter(|it| *it != found).map(|it| format!(" (expected: {it})"));
            format!(
                "{mark:4}  {:13}  {found}{}",
                name.replace('_', " "),
                expected.unwrap_or_default()
            )
        };
        let last = format!(
            "drill {} has {}",
            self.name,
            if self.has_passed() { "passed" } else { "failed" }
        );
        [String::new()]
            .into_iter()
            .chain(self.checks().into_iter().map(line))
            .chain([last])
            .collect()
    }

    pub fn to_json(&self) -> Value {
        let check = |it: Check| json!({ "name": it.name, "passed": it.is_met, "expected": it.expected, "found": it.found });
        let entry = |it: &Moment| json!({ "at_ms": milliseconds(it.at), "event": it.kind, "text": it.text, "record": it.record });
        let is_measured = self.is_measured();
        json!({
            "version": 1, "name": self.name, "job": self.job, "seed": self.seed, "dry_run": false,
            "passed": self.has_passed(), "took_ms": milliseconds(self.took), "actions": self.actions,
            "longest_stall_ms": is_measured.then(|| milliseconds(self.longest_stall)),
            "steps_lost": self.knows_steps_lost().then_some(self.steps_lost), "final_size": self.size_after,
            "checks": self.checks().into_iter().map(check).collect::<Value>(),
            "timeline": self.timeline.iter().map(entry).collect::<Value>(),
        })
    }

    pub fn to_junit(&self) -> String {
        let checks: Vec<_> =
            self.checks().into_iter().filter(|check| check.expected.is_some()).collect();
        let (name, failures) =
            (one_line(&self.name), checks.iter().filter(|check| !check.is_met).count());
        let xml = html! {
            (PreEscaped(r#"<?xml version="1.0" encoding="UTF-8"?>"#))
            testsuites {
                testsuite name=(name) tests=(checks.len()) failures=(failures) errors="0" time=(format!("{:.3}", self.took.as_secs_f64())) {
                    properties {
                        property name="job" value=(one_line(&self.job)) {}
                        property name="seed" value=(self.seed) {}
                    }
                    @for check in &checks {
                        testcase classname=(name) name=(check.name) {
                            @if let (false, Some(expected)) = (check.is_met, &check.expected) {
                                failure message=(one_line(&format!("expected: {expected}; found: {}", check.found))) {}
                            }
                        }
                    }
                    system-out { @for entry in &self.timeline { (entry) "\n" } }
                }
            }
        };
        xml.into_string().replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}") + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unmet(expect: Expectations, records: &[Value]) -> Vec<&'static str> {
        let mut verdict = Verdict {
            expect,
            has_settled: true,
            has_steps: true,
            size_before: 4,
            size_after: Some(3),
            ..Verdict::default()
        };
        records.iter().for_each(|record| {
            verdict.learn(&serde_json::from_value(record.clone()).unwrap(), Some(30))
        });
        verdict.checks().into_iter().filter(|check| !check.is_met).map(|check| check.name).collect()
    }

    #[test]
    fn each_expectation_is_judged_at_its_limit() {
        let records = [
            json!({ "event": "fault", "stage": "training", "rank": 1, "step": 25,
                    "seat": 1, "node": "a", "cause": "killed" }),
            json!({ "event": "decision", "action": "restart" }),
            json!({ "event": "recovered", "step": 20, "stall_ms": 900.0 }),
        ];
        let expect = |action, stall, steps, size| Expectations {
            actions: vec![action],
            longest_stall: Some(Duration::from_millis(stall)),
            steps_lost: Some(steps),
            final_size: Some(size),
        };
        let met = expect(Some(Action::Restart), 900, 5, Size::Ranks(3));
        assert_eq!(unmet(met.clone(), &records), [""; 0]);
        assert_eq!(
            unmet(expect(None, 899, 4, Size::Same), &records),
            ["action", "longest_stall", "steps_lost", "final_size"]
        );
        assert_eq!(unmet(met.clone(), &records[..2]), ["longest_stall", "steps_lost"]);
        let unseen = [records[0].clone(), json!({ "event": "decision", "action": "auto" })];
        assert_eq!(unmet(met.clone(), &unseen), ["action", "longest_stall"]);
        assert_eq!(unmet(met, &[]), ["action"]);
    }
}
