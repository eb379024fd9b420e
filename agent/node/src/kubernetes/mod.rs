//! The agent in a pod: its calls to the API server, all of which are about that pod and its node.

mod events;
mod watch;

use std::rc::Rc;
use std::time::Duration;

use reknit_base::console::Console;
use reknit_config::Pod;
use reknit_network::http;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::status_cache::StatusCache;

/// The chart keeps new pods off a node that has this label.
const NEEDS_REBOOT: &str = "reknit/needs-reboot";
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER: usize = 4 << 20;

#[derive(Clone)]
pub struct Api {
    client: Client,
    pod: Pod,
}

pub fn start(api: Api, status_cache: &Rc<StatusCache>, console: &Console) {
    events::start(api.clone(), status_cache, console);
    tokio::task::spawn_local(watch::own_pod(api, Rc::clone(status_cache), console.clone()));
}

impl Api {
    pub fn new(pod: Pod) -> Result<Self, String> {
        let ca = secret(&pod, "ca.crt")
            .map_err(|problem| format!("{problem}; give the pod a service account's token"))?;
        Ok(Self { client: http::client(true, Some(&ca), None)?, pod })
    }

    /// The kubelet replaces the token every so often, so each request reads it again.
    fn request(&self, method: Method, path: &str) -> Result<RequestBuilder, String> {
        let request =
            self.client.request(method, format!("https://{}/api/v1/{path}", self.pod.api));
        Ok(request.bearer_auth(secret(&self.pod, "token")?.trim()))
    }

    fn in_namespace(&self, path: &str) -> String {
        format!("namespaces/{}/{path}", self.pod.namespace)
    }

    /// The reboot itself is for whatever mends the cluster's nodes.
    pub async fn ask_for_a_reboot(&self, job: &str) -> Result<(), String> {
        let Pod { name, namespace, uid, node, .. } = &self.pod;
        let why = format!(
            "asked for at {:.0} by pod {namespace}/{name} of job {job}",
            jiff::Timestamp::now()
        );
        let mark = json!({ "metadata": { "labels": { NEEDS_REBOOT: "true" }, "annotations": { NEEDS_REBOOT: why } } });
        let patch = self.request(Method::PATCH, &format!("nodes/{node}"))?;
        let patch = patch.header(CONTENT_TYPE, "application/merge-patch+json").json(&mark);
        send(patch.timeout(TIMEOUT))
            .await
            .map_err(|problem| format!("node {node} cannot be labelled: {problem}"))?;
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name, "namespace": namespace },
            "deleteOptions": { "preconditions": { "uid": uid } },
        });
        let evict =
            self.request(Method::POST, &self.in_namespace(&format!("pods/{name}/eviction")))?;
        let evicted = send(evict.json(&eviction).timeout(TIMEOUT)).await;
        evicted.map(drop).map_err(|problem| format!("its pod cannot be evicted: {problem}"))
    }
}

fn secret(pod: &Pod, name: &str) -> Result<String, String> {
    let path = pod.service_account.join(name);
    std::fs::read_to_string(&path)
        .map_err(|error| format!("cannot read {}: {error}", path.display()))
}

async fn send(request: RequestBuilder) -> Result<Response, String> {
    let response = request.send().await.map_err(|error| http::explain(&error))?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let answer: Value =
        serde_json::from_str(&http::read(response, MAX_ANSWER).await?).unwrap_or_default();
    Err(answer["message"].as_str().map_or_else(|| format!("the answer is {status}"), String::from))
}
