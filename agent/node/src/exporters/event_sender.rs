//! Posts events in their order, from a queue of limited length, with a limited number of tries.

use std::time::Duration;

use prometheus::Counter;
use reknit_base::console::Console;
use reknit_network::http;
use reqwest::{RequestBuilder, StatusCode};
use serde_json::Value;
use tokio::sync::{mpsc, watch};

use crate::status_cache::{StatusCache, Unsent};

const QUEUE: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(5);
/// The pause before each try, in seconds.
const TRIES: [u64; 4] = [0, 1, 2, 4];

pub struct EventSender {
    queue: mpsc::Sender<(Value, Unsent)>,
    unsent: watch::Sender<()>,
    undelivered: Counter,
}

impl EventSender {
    /// `request` is called for each try.
    pub fn start(
        to: &'static str,
        status_cache: &StatusCache,
        console: &Console,
        request: impl Fn() -> Result<RequestBuilder, String> + 'static,
    ) -> Self {
        let (queue, mut bodies) = mpsc::channel(QUEUE);
        let undelivered = status_cache.metrics.undelivered.with_label_values(&[to]);
        let (lost, console) = (undelivered.clone(), console.clone());
        tokio::task::spawn_local(async move {
            let mut is_failing = false;
            while let Some((body, _unsent)) = bodies.recv().await {
                let delivered = deliver(&request, &body).await.inspect_err(|_| lost.inc());
                if let (Err(problem), false) = (&delivered, is_failing) {
                    console.warn(format!(
                        "events for {to} are being lost, and training goes on: {problem}"
                    ));
                }
                is_failing = delivered.is_err();
            }
        });
        Self { queue, unsent: status_cache.unsent.clone(), undelivered }
    }

    pub fn post(&self, body: Value) {
        if self.queue.try_send((body, self.unsent.subscribe())).is_err() {
            self.undelivered.inc();
        }
    }
}

async fn deliver(
    request: &impl Fn() -> Result<RequestBuilder, String>,
    body: &Value,
) -> Result<(), String> {
    use StatusCode as Code;
    let mut problem = String::new();
    for pause in TRIES {
        tokio::time::sleep(Duration::from_secs(pause)).await;
        let sent = async {
            request()?
                .timeout(TIMEOUT)
                .json(body)
                .send()
                .await
                .map_err(|error| http::explain(&error))
        };
        problem = match sent.await.map(|answer| answer.status()) {
            // A conflict is with an earlier try that got through.
            Ok(status) if status.is_success() || status == Code::CONFLICT && pause > 0 => {
                return Ok(());
            }
            // A token may have been replaced just now.
            Ok(status @ (Code::UNAUTHORIZED | Code::REQUEST_TIMEOUT | Code::TOO_MANY_REQUESTS)) => {
                format!("the answer is {status}")
            }
            Ok(status) if status.is_server_error() => format!("the answer is {status}"),
            Ok(status) => return Err(format!("the answer is {status}")),
            Err(problem) => problem,
        };
    }
    Err(problem)
}
