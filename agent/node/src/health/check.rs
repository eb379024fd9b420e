//! The node check, which a node passes before it takes seats, and before it takes them again.

use std::time::Duration;

use reknit_base::runtime::within;
use reknit_protocol::{HealthIssue, Need, Source, Span};
use tokio::task::JoinSet;

use super::chart::LASTING;
use super::shell::{self, Ended};
use super::{Health, sums};

const SUMS: &str = "sums";
const GPUS: &str = "gpus";
const DEVICE_TEST: &str = include_str!("_reknit_devices.py");
const CANNOT_TELL: i32 = 77;
/// What the test of the GPUs gets beyond its time-out, to import PyTorch.
const IMPORT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// At each start, where it must cost no time.
    Quick,
    /// The GPUs compute too.
    Full,
}

pub enum Verdict {
    Passed,
    Skipped(String),
    Ails(HealthIssue),
}

impl Health {
    /// Gives the verdict of each source, probe and test, by name.
    pub async fn examine(&self, depth: Depth, timeout: Duration) -> Vec<(String, Verdict)> {
        let (probers, mut probing) = (self.probers.borrow().0.clone(), JoinSet::new());
        for prober in &probers {
            probing.spawn_local(prober.clone().check());
        }
        self.note_test(SUMS, sums::alone(timeout).await);
        let gpus = match depth {
            Depth::Quick => Err("only a full check has them compute".into()),
            Depth::Full => self.test_gpus(timeout).await,
        };
        probing.join_all().await;

        let conditions = self.chart.conditions();
        let verdict = |source, about: Option<&str>, state: Result<(), String>| {
            let own = conditions
                .iter()
                .filter(|((of, what), _)| *of == source && about.is_none_or(|about| about == what));
            match (
                own.map(|(_, health_issue)| health_issue)
                    .max_by_key(|health_issue| health_issue.need),
                state,
            ) {
                (Some(health_issue), _) => Verdict::Ails(health_issue.clone()),
                (None, Ok(())) => Verdict::Passed,
                (None, Err(why)) => Verdict::Skipped(why),
            }
        };
        let sources = self
            .sources
            .iter()
            .map(|(source, state)| (source.name().into(), verdict(*source, None, state.clone())));
        let probes = probers.iter().map(|p| {
            (format!("probe {}", p.name()), verdict(Source::Probe, Some(p.name()), Ok(())))
        });
        let tests = [(SUMS, Ok(())), (GPUS, gpus)]
            .map(|(name, state)| (name.into(), verdict(Source::Check, Some(name), state)));
        sources.chain(probes).chain(tests).collect()
    }

    /// Fails with what keeps the node from training.
    pub async fn check(&self, depth: Depth, timeout: Duration) -> Result<(), String> {
        self.examine(depth, timeout).await;
        self.chart.bar().map_or(Ok(()), |health_issue| Err(health_issue.message))
    }

    fn note_test(&self, name: &str, result: Result<(), String>) {
        let problem = result
            .err()
            .map(|why| (Need::Quarantine, format!("its test of {name} has failed: {why}")));
        self.chart.note(Source::Check, name, problem);
    }

    /// Fails with the reason why there was no test.
    async fn test_gpus(&self, timeout: Duration) -> Result<(), String> {
        if self.absent().any(|(source, _)| source == Source::Nvml.name()) {
            return Err("NVML shows none".into());
        }
        let python = crate::runner::own_python().ok_or("there is no python3 on the PATH")?;
        let (python, timeout) = (python.to_string_lossy(), timeout + IMPORT);
        let result = match within(timeout, shell::run(&[&python, "-c", DEVICE_TEST])).await {
            None => Err(format!("it has not ended within {}", Span(timeout))),
            Some(Ok(Some(Ended { code: 0, .. }))) => Ok(()),
            Some(Ok(Some(Ended { code: CANNOT_TELL, said }))) => return Err(said),
            Some(Ok(Some(Ended { said, .. }))) => Err(said),
            Some(_) => return Err("the test could not be run to its end".into()),
        };
        // Someone may have reset the GPU meanwhile. Nothing but a reboot mends the others.
        for ((source, about), health_issue) in self.chart.conditions() {
            if result.is_ok() && about.starts_with(LASTING) && health_issue.need == Need::Reset {
                self.chart.note(source, &about, None);
            }
        }
        self.note_test(GPUS, result);
        Ok(())
    }
}
