//! Watches this pod, and drains the node once the pod is to be deleted.
//!
//! SIGTERM would do that too, but a preStop hook may delay it and a shell may swallow it.

use std::rc::Rc;
use std::time::Duration;

use reknit_base::console::Console;
use reknit_network::kubernetes::{Api, Failure, Watch};
use serde_json::Value;

use crate::status_cache::StatusCache;

/// How long one watch lasts. Each begins with the pod as it is, so nothing is missed between two.
const WATCH: Duration = Duration::from_secs(300);
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];

pub(super) async fn own_pod(api: Api, status_cache: Rc<StatusCache>, console: Console) {
    let [first, longest] = PAUSES;
    let mut pause = first;
    loop {
        match watch(&api).await {
            Ok(Some(reason)) => return status_cache.leave(reason),
            Ok(None) => pause = first,
            Err(problem) => {
                if pause == first {
                    console.warn(format!(
                        "this pod cannot be watched for now, so only SIGTERM drains it: {problem}"
                    ));
                }
                pause = longest.min(pause * 2);
            }
        }
        tokio::time::sleep(pause).await;
    }
}

async fn watch(api: &Api) -> Result<Option<String>, Failure> {
    let mut watch = Watch::open(api.watch("pods", &api.pod.name, WATCH)?).await?;
    while let Some(change) = watch.next().await? {
        if let Some(reason) = doom(&change) {
            return Ok(Some(reason));
        }
    }
    Ok(None)
}

/// A `DisruptionTarget` condition alone is no doom, since the disruption may be called off.
fn doom(change: &Value) -> Option<String> {
    let pod = &change["object"];
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    let disruption =
        conditions.find(|it| it["type"] == "DisruptionTarget" && it["status"] == "True");
    let why = disruption
        .and_then(|it| Some(format!(" ({})", it["reason"].as_str()?)))
        .unwrap_or_default();
    let is_doomed = change["type"] == "DELETED" || pod["metadata"]["deletionTimestamp"].is_string();
    is_doomed.then(|| format!("this pod is being deleted{why}"))
}
