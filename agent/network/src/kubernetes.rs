//! Requests to the Kubernetes API server, from a pod and with its service account.

use std::path::Path;
use std::time::Duration;

use reknit_config::Pod;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use serde_json::Value;

use crate::http;

const MAX_ANSWER: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// None if the server has not answered.
    pub status: Option<StatusCode>,
    /// How long a server that is overloaded wants to be left alone.
    pub retry_after: Option<Duration>,
    message: String,
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { status: None, retry_after: None, message }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        http::explain(&error).into()
    }
}

#[derive(Clone)]
pub struct Api {
    client: Client,
    pub pod: Pod,
}

impl Api {
    pub fn new(pod: Pod) -> Result<Self, String> {
        let ca = read(&pod.service_account.join("ca.crt"))
            .map_err(|problem| format!("{problem}; give the pod a service account's token"))?;
        Ok(Self { client: http::client(true, Some(&ca), None)?, pod })
    }

    /// The kubelet replaces the token every so often, so each request reads it again.
    pub fn request(&self, method: Method, path: &str) -> Result<RequestBuilder, String> {
        let url = format!("https://{}/api/v1/{path}", self.pod.api);
        let token = read(&self.pod.service_account.join("token"))?;
        Ok(self.client.request(method, url).bearer_auth(token.trim()))
    }

    /// With a `resourceVersion` among the changes, it is a compare-and-swap.
    pub fn patch(&self, path: &str, changes: &Value) -> Result<RequestBuilder, String> {
        let request = self.request(Method::PATCH, path)?;
        Ok(request.header(CONTENT_TYPE, "application/merge-patch+json").json(changes))
    }

    /// The watch begins with the object as it is, so it names no version that could have expired.
    pub fn watch(&self, kind: &str, name: &str, time: Duration) -> Result<RequestBuilder, String> {
        let seconds = time.as_secs();
        let path =
            format!("{kind}?watch=1&fieldSelector=metadata.name%3D{name}&timeoutSeconds={seconds}");
        Ok(self.request(Method::GET, &self.in_namespace(&path))?.timeout(time + http::TIMEOUT))
    }

    pub fn in_namespace(&self, path: &str) -> String {
        format!("namespaces/{}/{path}", self.pod.namespace)
    }
}

fn read(path: &Path) -> Result<String, String> {
    std::fs::read_to_string(path)
        .map_err(|error| format!("cannot read {}: {error}", path.display()))
}

pub async fn send(request: RequestBuilder) -> Result<Response, Failure> {
    let response = request.send().await?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let seconds = response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
    let answer: Value =
        serde_json::from_str(&http::read(response, MAX_ANSWER).await?).unwrap_or_default();
    let message =
        answer["message"].as_str().map_or_else(|| format!("the answer is {status}"), String::from);
    Err(Failure { status: Some(status), retry_after: seconds.map(Duration::from_secs), message })
}

/// Sends a request that is answered with an object.
pub async fn object(request: RequestBuilder) -> Result<Value, Failure> {
    let text = http::read(send(request).await?, MAX_ANSWER).await?;
    serde_json::from_str(&text).map_err(|error| format!("the answer is no JSON: {error}").into())
}

/// The changes to one object.
pub struct Watch {
    response: Response,
    unread: Vec<u8>,
}

impl Watch {
    pub async fn open(request: RequestBuilder) -> Result<Self, Failure> {
        Ok(Self { response: send(request).await?, unread: Vec::new() })
    }

    /// None once the watch has ended or expired. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Option<Value>, Failure> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let change = serde_json::from_slice::<Value>(self.unread.drain(..=end).as_slice());
                return Ok(change.ok().filter(|change| change["type"] != "ERROR"));
            }
            if self.unread.len() > MAX_ANSWER {
                return Err(format!("an answer is over the limit of {MAX_ANSWER} bytes").into());
            }
            let Some(chunk) = self.response.chunk().await? else { return Ok(None) };
            self.unread.extend_from_slice(&chunk);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_watch_that_has_expired_ends() {
        let text = "{\"type\":\"ADDED\"}\n{\"type\":\"ERROR\",\"object\":{\"code\":410}}\n";
        let mut watch = Watch { response: hyper::Response::new(text).into(), unread: Vec::new() };
        assert_eq!(watch.next().await.unwrap().unwrap()["type"], "ADDED");
        assert_eq!(watch.next().await.unwrap(), None);
    }
}
