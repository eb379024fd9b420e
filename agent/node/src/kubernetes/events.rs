//! Posts the job's events as Events on this pod.

use reknit_base::console::{Console, one_line};
use reknit_config::{NOTABLE, Pod};
use reknit_events::Entry;
use reknit_events::record::OutcomeName;
use reknit_network::kubernetes::Api;
use reqwest::Method;
use serde_json::{Value, json};

use crate::exporters::EventSender;
use crate::status_cache::StatusCache;

/// The API server's limit.
const MAX_MESSAGE: usize = 1024;

/// Each event goes out once: from the node that it is about, or else from the leader.
pub(super) fn start(api: Api, status_cache: &StatusCache, console: &Console) {
    let pod = api.pod.clone();
    let request = move || api.request(Method::POST, &api.in_namespace("events"));
    let event_sender = EventSender::start("kubernetes", status_cache, console, request);
    status_cache.listen(move |job, told, record| {
        // Such a node may be in no state to post.
        let is_absent = matches!(
            record.entry,
            Entry::NodeLost(_) | Entry::NodeGivenUp(_) | Entry::NodeSilent(_)
        );
        let about = record.entry.node().filter(|_| !is_absent);
        if let Some(line) =
            told.line.as_ref().filter(|_| about.map_or(job.ties.leads, |it| *it == job.node))
        {
            let is_fine = match &record.entry {
                Entry::Ended(end) => {
                    matches!(end.outcome, OutcomeName::Succeeded | OutcomeName::Stopped)
                }
                other => matches!(other, Entry::Decision { .. }),
            };
            event_sender.post(event(
                &pod,
                &told.kind,
                line,
                NOTABLE.contains(&told.kind.as_str()) && !is_fine,
            ));
        }
    });
}

fn event(pod: &Pod, kind: &str, line: &str, is_warning: bool) -> Value {
    let capital = |word: &str| word[..1].to_uppercase() + &word[1..];
    let (now, line) = (format!("{:.0}", jiff::Timestamp::now()), one_line(line));
    json!({
        "apiVersion": "v1", "kind": "Event",
        "metadata": { "name": format!("reknit.{}", uuid::Uuid::new_v4().simple()) },
        "involvedObject": { "apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid },
        "type": if is_warning { "Warning" } else { "Normal" },
        "reason": kind.split('_').map(capital).collect::<String>(),
        "message": line[..line.floor_char_boundary(MAX_MESSAGE)],
        "source": { "component": "reknit", "host": pod.node },
        "firstTimestamp": now, "lastTimestamp": now, "count": 1,
    })
}
