//! The ways in which word of a job leaves its agent. None of them can delay a recovery.

mod caller;
mod event_sender;
mod server;
mod webhook;

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use reknit_config::Http;
use reknit_network::kubernetes::Api;
use reknit_protocol::{Address, Outcome};

pub use self::event_sender::EventSender;
use crate::kubernetes;
use crate::operator;
use crate::status_cache::StatusCache;
use reknit_base::console::{Console, plain};
use reknit_base::error::{Doing, Error};

const USUAL_PORT: u16 = 9477;
/// How long the end of the process waits for what is still to be sent.
const LAST_WORDS: Duration = Duration::from_secs(5);
/// Prometheus' default, and a margin.
const LONGEST_SCRAPE_INTERVAL: Duration = Duration::from_secs(65);
/// How long the answer to the last scrape has to reach its socket.
const ANSWER_LEAVES: Duration = Duration::from_millis(100);
/// Kubernetes keeps 4,096 bytes of a termination message.
const MAX_TERMINATION: usize = 4000;

pub struct Exporters {
    pub status_cache: Rc<StatusCache>,
    /// None in a pod, whose Job tells Prometheus how it has ended.
    scrapes: Option<server::Scrapes>,
    termination_log: Option<PathBuf>,
    console: Console,
}

impl Exporters {
    pub fn start(
        config: &reknit_config::Exporters,
        is_standalone: bool,
        console: &Console,
    ) -> Result<Self, Error> {
        let status_cache = Rc::new(StatusCache::default());
        let scrapes = server::Scrapes::default();
        let serve = |address| {
            let status_cache = Rc::clone(&status_cache);
            server::start(address, config.public_status, status_cache, scrapes.clone(), console)
        };
        match &config.http {
            Http::At(address) => serve(address).map_err(|error| {
                Error::WrongCall(format!("--http: cannot listen at {address}: {error}; give a free port of this node, or off"))
            })?,
            Http::Usual if is_standalone => {
                if let Err(error) = serve(&Address { host: "127.0.0.1".into(), port: USUAL_PORT }) {
                    console.say(format!("HTTP is not served, since port {USUAL_PORT} cannot be had: {error}; see --http"));
                }
            }
            Http::Usual | Http::Off => {}
        }
        if let Some(config) = &config.webhook {
            webhook::start(config, &status_cache, console).map_err(Error::WrongCall)?;
        }
        if let Some(pod) = config.pod.clone() {
            kubernetes::start(
                pod.and_then(Api::new).map_err(Error::WrongCall)?,
                &status_cache,
                console,
            );
        }
        operator::listen(Rc::clone(&status_cache)).doing("listen for operators")?;
        Ok(Self {
            status_cache,
            scrapes: config.pod.is_none().then_some(scrapes),
            termination_log: config.termination_log.clone(),
            console: console.clone(),
        })
    }

    /// Gives how the job has ended for this node, if anyone has said.
    pub fn end_job(&self) -> Option<Outcome> {
        let (outcome, words) = self.status_cache.end();
        let words = plain(&words);
        if let Some(path) = &self.termination_log
            && let Err(error) = std::fs::write(
                path,
                format!("{}\n", &words[..words.floor_char_boundary(MAX_TERMINATION)]),
            )
        {
            self.console
                .warn(format!("--termination-log: cannot write to {}: {error}", path.display()));
        }
        outcome
    }

    pub async fn flush(&self) {
        let _ = tokio::time::timeout(LAST_WORDS, self.status_cache.unsent.closed()).await;
        self.await_last_scrape().await;
    }

    /// Otherwise Prometheus could not tell a job that has finished from one that has died.
    async fn await_last_scrape(&self) {
        let Some(scrapes) = &self.scrapes else { return };
        let Some((last, false)) = *scrapes.borrow() else { return };
        let left = LONGEST_SCRAPE_INTERVAL.saturating_sub(last.elapsed());
        if self.status_cache.has_finished() && !left.is_zero() {
            self.console.say("waiting for Prometheus to learn of the end; Ctrl-C ends the wait");
            if tokio::time::timeout(left, scrapes.subscribe().changed()).await.is_ok() {
                tokio::time::sleep(ANSWER_LEAVES).await;
            }
        }
    }
}
