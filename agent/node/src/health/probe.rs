//! The operator's own probes: a command, or an HTTP check.

use std::time::Duration;

use reknit_base::error::Error;
use reknit_base::runtime::within;
use reknit_config::{Probe, ProbeTarget};
use reknit_network::http;
use reknit_protocol::{Source, Span};
use reqwest::{Client, Url};

use super::chart::Chart;
use super::shell::{self, Ended};

/// Between the tries of a node check.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
enum Target {
    Command(String),
    Http(Client, Url),
}

#[derive(Clone)]
pub(super) struct Prober {
    probe: Probe,
    target: Target,
    chart: Chart,
}

pub(super) fn prepare(probes: &[Probe], chart: &Chart) -> Result<Vec<Prober>, Error> {
    let prepare = |probe: &Probe| {
        let refuse =
            |problem: String| Error::WrongCall(format!("probe {:?}: {problem}", probe.name));
        let target = match &probe.target {
            ProbeTarget::Command(line) => Target::Command(line.clone()),
            ProbeTarget::Url(url) => {
                let url = Url::parse(url)
                    .map_err(|error| refuse(format!("its URL is malformed: {error}")))?;
                Target::Http(
                    http::client(url.scheme() == "https", None, None).map_err(refuse)?,
                    url,
                )
            }
        };
        Ok(Prober { probe: probe.clone(), target, chart: chart.clone() })
    };
    probes.iter().map(prepare).collect()
}

impl Prober {
    pub(super) fn name(&self) -> &str {
        &self.probe.name
    }

    pub(super) async fn watch(self) {
        loop {
            tokio::time::sleep(self.probe.every).await;
            self.settle(self.probe.every).await;
        }
    }

    pub(super) async fn check(self) {
        self.settle(PAUSE).await;
    }

    /// Runs it until it passes once, or has failed as often as it may.
    async fn settle(&self, pause: Duration) {
        let Probe { name, needs, failures, .. } = &self.probe;
        for left in (0..*failures).rev() {
            match self.run().await {
                None => return,
                Some(Ok(())) => return self.chart.note(Source::Probe, name, None),
                Some(Err(why)) if left == 0 => {
                    self.chart.note(
                        Source::Probe,
                        name,
                        Some((*needs, format!("probe {name:?} {why}"))),
                    );
                }
                Some(Err(_)) => tokio::time::sleep(pause).await,
            }
        }
    }

    /// None if it came to nothing, through no fault of the node's.
    async fn run(&self) -> Option<Result<(), String>> {
        let run = async {
            Some(match &self.target {
                Target::Command(line) => match shell::run(&["/bin/sh", "-c", line])
                    .await
                    .transpose()?
                {
                    Ok(Ended { code: 0, .. }) => Ok(()),
                    Ok(Ended { code, said }) if said.is_empty() => {
                        Err(format!("has exited with code {code}"))
                    }
                    Ok(Ended { code, said }) => Err(format!("has exited with code {code}: {said}")),
                    Err(error) => Err(format!("cannot be run: {error}")),
                },
                Target::Http(client, url) => match client.get(url.clone()).send().await {
                    Ok(answer) if answer.status().is_success() => Ok(()),
                    Ok(answer) => Err(format!("was answered with {}", answer.status())),
                    Err(error) => Err(format!("got no answer: {}", http::explain(&error))),
                },
            })
        };
        let late = || Some(Err(format!("has not ended within {}", Span(self.probe.timeout))));
        within(self.probe.timeout, run).await.unwrap_or_else(late)
    }
}
