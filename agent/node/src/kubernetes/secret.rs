//! The job's secret, which the first agent writes into an empty Secret.
//!
//! A chart cannot make it: where Helm only renders, as under Argo CD, each sync would make another.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use reknit_base::error::Error;
use reknit_config::Secret;
use reknit_network::http::TIMEOUT;
use reknit_network::kubernetes::{Api, Failure, object};
use reknit_network::peers::new_secret;
use reqwest::Method;
use serde_json::json;
use tokio::time::Instant;

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub async fn shared_secret(api: &Api, name: &str, patience: Duration) -> Result<Secret, Error> {
    let began = Instant::now();
    let problem = loop {
        match read_or_make(api, name).await {
            Ok(text) => match Secret::new(&text) {
                Ok(secret) => return Ok(secret),
                Err(problem) => break problem,
            },
            Err(failure) if matches!(failure.status.map(|it| it.as_u16()), Some(403 | 404)) => {
                break format!(
                    "{failure}; create it, and let the service account get and patch it"
                );
            }
            Err(failure) if began.elapsed() > patience => {
                return Err(Error::Failed(format!("the Secret {name} cannot be had: {failure}")));
            }
            Err(failure) => tokio::time::sleep(failure.retry_after.unwrap_or(RETRY_AFTER)).await,
        }
    };
    Err(Error::WrongCall(format!("--kubernetes-secret {name}: {problem}")))
}

/// Fails with a conflict if another agent was first.
async fn read_or_make(api: &Api, name: &str) -> Result<String, Failure> {
    let path = api.in_namespace(&format!("secrets/{name}"));
    let mut found = object(api.request(Method::GET, &path)?.timeout(TIMEOUT)).await?;
    if found["data"]["secret"].is_null() {
        let changes = json!({
            "metadata": { "resourceVersion": found["metadata"]["resourceVersion"] },
            "data": { "secret": BASE64.encode(new_secret()) },
        });
        found = object(api.patch(&path, &changes)?.timeout(TIMEOUT)).await?;
    }
    let bytes = BASE64.decode(found["data"]["secret"].as_str().unwrap_or_default());
    Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
}
