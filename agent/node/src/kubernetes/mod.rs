//! The agent in a pod: its calls to the API server about that pod, its node and its secret.

mod events;
mod secret;
mod watch;

use std::rc::Rc;

use reknit_base::console::Console;
use reknit_config::Pod;
use reknit_network::http::TIMEOUT;
use reknit_network::kubernetes::{Api, send};
use reqwest::Method;
use serde_json::json;

pub use self::secret::shared_secret;
use crate::status_cache::StatusCache;

/// The chart keeps new pods off a node that has this label.
const NEEDS_REBOOT: &str = "reknit/needs-reboot";

pub fn start(api: Api, status_cache: &Rc<StatusCache>, console: &Console) {
    events::start(api.clone(), status_cache, console);
    tokio::task::spawn_local(watch::own_pod(api, Rc::clone(status_cache), console.clone()));
}

/// The reboot itself is for whatever mends the cluster's nodes.
pub async fn ask_for_a_reboot(api: &Api, job: &str) -> Result<(), String> {
    let Pod { name, namespace, uid, node, .. } = &api.pod;
    let why = format!(
        "asked for at {:.0} by pod {namespace}/{name} of job {job}",
        jiff::Timestamp::now()
    );
    let mark = json!({ "metadata": { "labels": { NEEDS_REBOOT: "true" }, "annotations": { NEEDS_REBOOT: why } } });
    send(api.patch(&format!("nodes/{node}"), &mark)?.timeout(TIMEOUT))
        .await
        .map_err(|problem| format!("node {node} cannot be labelled: {problem}"))?;
    let eviction = json!({
        "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name, "namespace": namespace },
        "deleteOptions": { "preconditions": { "uid": uid } },
    });
    let evict = api.request(Method::POST, &api.in_namespace(&format!("pods/{name}/eviction")))?;
    let evicted = send(evict.json(&eviction).timeout(TIMEOUT)).await;
    evicted.map(drop).map_err(|problem| format!("its pod cannot be evicted: {problem}"))
}
