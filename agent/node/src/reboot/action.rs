//! The four ways to ask for a reboot. None is a default.

use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::time::Duration;

use reknit_config::{Credentials, Pod, RebootAction};
use reknit_network::http;
use reknit_network::kubernetes::Api;
use reknit_protocol::NodeId;
use reqwest::{Client, Url};
use serde_json::json;

use super::redfish;
use crate::kubernetes;

const HTTP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) enum Action {
    Command(String),
    Http { client: Client, url: Url, is_redfish: bool, credentials: Option<Credentials> },
    Kubernetes(Box<Api>),
}

impl Action {
    pub(super) fn new(
        config: &RebootAction,
        pod: Option<Result<Pod, String>>,
    ) -> Result<Self, String> {
        let (url, is_redfish, credentials, ca) = match config.clone() {
            RebootAction::Command(command) => return Ok(Self::Command(command)),
            RebootAction::Kubernetes => {
                let pod = pod.ok_or("--reboot-kubernetes needs --kubernetes")??;
                return Ok(Self::Kubernetes(Box::new(Api::new(pod)?)));
            }
            RebootAction::Http { url, is_redfish, credentials, ca } => {
                (url, is_redfish, credentials, ca)
            }
        };
        let url = Url::parse(&url)
            .map_err(|error| format!("the reboot action's URL is malformed: {error}"))?;
        let client = http::client(url.scheme() == "https", ca.as_deref(), None)?;
        Ok(Self::Http { client, url, is_redfish, credentials })
    }

    pub(super) async fn run(&self, job: &str, node: &NodeId) -> Result<(), String> {
        let (client, url, is_redfish, credentials) = match self {
            Self::Http { client, url, is_redfish, credentials } => {
                (client, url, is_redfish, credentials)
            }
            Self::Kubernetes(api) => return kubernetes::ask_for_a_reboot(api, job).await,
            Self::Command(line) => {
                let (line, job, node) = (line.clone(), job.to_owned(), node.clone());
                let ran = tokio::task::spawn_blocking(move || shell(&line, &job, &node)).await;
                return match ran.map_err(Into::into).flatten() {
                    // With no code at all, the shutdown has ended the shell.
                    Ok(code) if ["0", ""].contains(&code.trim()) => Ok(()),
                    Ok(code) => Err(format!("its command exited with code {}", code.trim())),
                    Err(error) => Err(format!("its command cannot be run: {error}")),
                };
            }
        };
        let (url, body) = if *is_redfish {
            redfish::reset(client, url, credentials.as_ref()).await?
        } else {
            let host = reknit_network::peers::host_name();
            (
                url.clone(),
                json!({ "version": 1, "action": "reboot", "job": job, "node": node, "host": host }),
            )
        };
        let request = client.post(url).timeout(HTTP_TIMEOUT).json(&body);
        match http::signed(request, credentials.as_ref())
            .send()
            .await
            .map_err(|error| format!("its request failed: {}", http::explain(&error)))?
            .status()
        {
            status if status.is_success() => Ok(()),
            status => Err(format!("its request was answered with {status}")),
        }
    }
}

/// Gives the exit code as text. It comes through a pipe, since the runner reaps every child.
fn shell(line: &str, job: &str, node: &NodeId) -> io::Result<String> {
    let mut child = Command::new("/bin/sh")
        .args(["-c", r#"/bin/sh -c "$1" >&2; echo $?"#, "sh", line])
        .envs([("REKNIT_REBOOT_JOB", job), ("REKNIT_REBOOT_NODE", node.as_str())])
        .env_remove(reknit_config::SECRET_VARIABLE)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut code = String::new();
    child.stdout.take().map(|mut pipe| pipe.read_to_string(&mut code)).transpose()?;
    let _ = child.wait();
    Ok(code)
}
