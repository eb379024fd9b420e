//! Where word of a job goes: the event log, HTTP, a webhook and Kubernetes.

use std::path::PathBuf;

use reknit_protocol::Address;

use crate::layers::Layers;
use crate::{Credentials, Error, secrets, values};

const MIN_LOG_SIZE: u64 = 4 << 10;
const MAX_LOGS_KEPT: u32 = 100;
const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The kinds of event that call for someone's attention.
pub const NOTABLE: [&str; 11] = [
    "fault",
    "decision",
    "warning",
    "alert",
    "node_lost",
    "node_quarantined",
    "node_barred",
    "node_given_up",
    "reboot_failed",
    "checkpoint_failed",
    "ended",
];
const OTHERS: [&str; 24] = [
    "waiting",
    "plan",
    "recovered",
    "joined",
    "grown",
    "constraints",
    "forecast",
    "loop_opened",
    "loop_closed",
    "scaling",
    "stop_asked",
    "checkpoint_begun",
    "checkpoint_saved",
    "resumed",
    "nodes_tested",
    "node_leads",
    "node_spare",
    "node_seated",
    "node_silent",
    "node_draining",
    "node_drained",
    "node_cooling_down",
    "node_rebooted",
    "node_passed",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventFile {
    pub path: PathBuf,
    pub max_size: Option<u64>,
    pub keep: u32,
}

impl EventFile {
    pub(crate) fn load(layers: &Layers<'_>) -> Result<Option<Self>, Error> {
        let size = |text: &str| match values::is_off(text) {
            true => Ok(None),
            false if values::size(text)? < MIN_LOG_SIZE => Err("give at least 4K, or off".into()),
            false => values::size(text).map(Some),
        };
        let max_size = layers.get("events-max-size", size)?.unwrap_or(Some(64 << 20));
        let keep = layers.get("events-keep", values::count)?.unwrap_or(4);
        if keep > MAX_LOGS_KEPT {
            return Err(layers.refuse("events-keep", format!("give {MAX_LOGS_KEPT} at most")));
        }
        Ok(layers.path("events").map(|path| Self { path, max_size, keep }))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Http {
    #[default]
    Usual,
    Off,
    At(Address),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Webhook {
    pub url: String,
    pub kinds: Vec<&'static str>,
    pub credentials: Option<Credentials>,
    pub ca: Option<String>,
}

/// Who this agent is in Kubernetes, by the downward API.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    /// Kubernetes' own word for the machine.
    pub node: String,
    /// Its place in an Indexed Job.
    pub index: Option<u32>,
    pub api: Address,
    pub service_account: PathBuf,
}

impl Pod {
    fn load(layers: &Layers<'_>) -> Result<Self, String> {
        let variable = |name: &str| {
            let missing = || {
                format!(
                    "--kubernetes needs the variable {name}; set it from the downward API, as in deploy/"
                )
            };
            layers.variable(name).ok_or_else(missing)
        };
        Ok(Self {
            name: variable("POD_NAME")?,
            namespace: variable("POD_NAMESPACE")?,
            uid: variable("POD_UID")?,
            node: variable("NODE_NAME")?,
            index: layers.variable("JOB_COMPLETION_INDEX").and_then(|index| index.parse().ok()),
            api: Address {
                host: variable("KUBERNETES_SERVICE_HOST")?,
                port: values::port(&variable("KUBERNETES_SERVICE_PORT")?)?,
            },
            service_account: layers.path("service-account").unwrap_or(SERVICE_ACCOUNT.into()),
        })
    }

    /// It stays the same when the pod is replaced on the same machine, and so does a quarantine.
    pub(crate) fn node_name(&self) -> String {
        let suffix = self.index.map_or_else(|| self.name.clone(), |index| index.to_string());
        format!("{}/{suffix}", self.node)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exporters {
    pub http: Http,
    pub public_status: bool,
    pub webhook: Option<Webhook>,
    /// An error is for the agent to raise, so that a file can be checked outside any pod.
    pub pod: Option<Result<Pod, String>>,
    pub termination_log: Option<PathBuf>,
}

impl Exporters {
    pub(crate) fn load(layers: &Layers<'_>) -> Result<Self, Error> {
        let pod = layers.switch("kubernetes")?.then(|| Pod::load(layers));
        let usual = || pod.is_some().then(|| "/dev/termination-log".into());
        let kinds = layers.get("webhook-events", kinds)?.unwrap_or(NOTABLE.into());
        let credentials = layers.get("webhook-auth-file", secrets::credentials)?;
        let ca = layers.get("webhook-ca", secrets::pem)?;
        Ok(Self {
            http: layers.get("http", http)?.unwrap_or_default(),
            public_status: layers.switch("public-status")?,
            webhook: layers.get("webhook", values::url)?.map(|url| Webhook {
                url,
                kinds,
                credentials,
                ca,
            }),
            termination_log: layers.path("termination-log").or_else(usual),
            pod,
        })
    }
}

fn http(text: &str) -> Result<Http, String> {
    let bare = text.strip_prefix(':').unwrap_or(text);
    let (host, port) = match bare.bytes().all(|byte| byte.is_ascii_digit()) {
        _ if values::is_off(text) => return Ok(Http::Off),
        true => ("127.0.0.1".into(), Some(values::port(bare)?)),
        false => values::endpoint(text)?,
    };
    let port =
        port.ok_or_else(|| format!("`{text}` has no port; write it as 9477 or 0.0.0.0:9477"))?;
    Ok(Http::At(Address { host, port }))
}

fn kinds(text: &str) -> Result<Vec<&'static str>, String> {
    let all = [&NOTABLE[..], &OTHERS].concat();
    if text.eq_ignore_ascii_case("all") {
        return Ok(all);
    }
    text.split(',').map(|kind| values::one_of("event", kind.trim(), &all)).collect()
}
