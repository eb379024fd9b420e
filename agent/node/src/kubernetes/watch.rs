//! Watches this pod, and drains the node once the pod is to be deleted.
//!
//! SIGTERM would do that too, but a preStop hook may delay it and a shell may swallow it.

use std::rc::Rc;
use std::time::Duration;

use reknit_base::console::Console;
use reknit_network::http;
use reqwest::Method;
use serde_json::Value;

use super::{Api, MAX_ANSWER, send};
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

async fn watch(api: &Api) -> Result<Option<String>, String> {
    let (name, seconds) = (&api.pod.name, WATCH.as_secs());
    let path =
        format!("pods?watch=1&fieldSelector=metadata.name%3D{name}&timeoutSeconds={seconds}");
    let mut response =
        send(api.request(Method::GET, &api.in_namespace(&path))?.timeout(WATCH * 2)).await?;
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| http::explain(&error))? {
        bytes.extend_from_slice(&chunk);
        while let Some(end) = bytes.iter().position(|&byte| byte == b'\n') {
            let change: Value =
                serde_json::from_slice(bytes.drain(..=end).as_slice()).unwrap_or_default();
            if let Some(reason) = doom(&change) {
                return Ok(Some(reason));
            }
        }
        if bytes.len() > MAX_ANSWER {
            return Err(format!("an answer is over the limit of {MAX_ANSWER} bytes"));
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
