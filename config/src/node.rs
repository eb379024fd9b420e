//! The settings that belong to a node's agent: its secrets, time-outs, policy and reboot action.

use std::path::PathBuf;
use std::time::Duration;

use reknit_policies::Rulebook;
use reknit_protocol::Timeouts;

use crate::layers::Layers;
use crate::rendezvous::ETCD_FILES;
use crate::secrets::{self, credentials, pem};
use crate::{Credentials, Error, Exporters, HealthConfig, JobSecret, Pod, TlsFiles, rules, values};

pub(crate) const REBOOT_ACTIONS: [&str; 4] =
    ["reboot-command", "reboot-redfish", "reboot-webhook", "reboot-kubernetes"];
const MIN_NODE_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Etcd {
    pub files: TlsFiles,
    pub credentials: Option<Credentials>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RebootAction {
    Command(String),
    Http { url: String, is_redfish: bool, credentials: Option<Credentials>, ca: Option<String> },
    Kubernetes,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeConfig {
    pub name: Option<String>,
    /// Those of the rendezvous and of joiners come from elsewhere.
    pub timeouts: Timeouts,
    /// None where the user has no home, and has given none.
    pub state_dir: Option<PathBuf>,
    pub secret: JobSecret,
    /// The Secret in Kubernetes that takes the place of `secret`.
    pub kubernetes_secret: Option<String>,
    /// None to encrypt what leaves the machine.
    pub encrypt_data: Option<bool>,
    pub etcd: Etcd,
    pub reboot: Option<RebootAction>,
    pub boot_id_file: PathBuf,
    pub rules: Rulebook,
    pub health: HealthConfig,
    pub exporters: Exporters,
    pub refuses_drills: bool,
}

impl NodeConfig {
    pub(crate) fn load(layers: &Layers<'_>) -> Result<Self, Error> {
        let defaults = Timeouts::default();
        let time = |name, default| Ok(layers.get(name, values::duration)?.unwrap_or(default));
        let exporters = Exporters::load(layers)?;
        let of_the_pod = || exporters.pod.as_ref()?.as_ref().ok().map(Pod::node_name);
        let config = Self {
            name: layers.get("node-name", values::name)?.or_else(of_the_pod),
            exporters,
            refuses_drills: layers.switch("no-drills")?,
            timeouts: Timeouts {
                node: time("node-timeout", defaults.node)?,
                pause: time("pause-timeout", defaults.pause)?,
                store: time("store-timeout", defaults.store)?,
                cool_down: time("cool-down", defaults.cool_down)?,
                reboot: time("reboot-timeout", defaults.reboot)?,
                check: layers.get("check-timeout", values::interval)?.unwrap_or(defaults.check),
                ..defaults
            },
            rules: rules::rulebook(layers)?,
            health: HealthConfig::load(layers)?,
            state_dir: state_dir(layers),
            secret: JobSecret::load(layers)?,
            kubernetes_secret: layers.get("kubernetes-secret", values::kubernetes_name)?,
            encrypt_data: secrets::encrypts_data(layers)?,
            etcd: etcd(layers)?,
            reboot: reboot(layers)?,
            boot_id_file: layers
                .path("boot-id-file")
                .unwrap_or("/proc/sys/kernel/random/boot_id".into()),
        };
        if config.kubernetes_secret.is_some() && config.exporters.pod.is_none() {
            let problem = "it is for an agent in a pod; give --kubernetes too";
            return Err(layers.refuse("kubernetes-secret", problem));
        }
        for (name, time) in
            [("node-timeout", config.timeouts.node), ("store-timeout", config.timeouts.store)]
        {
            if time < MIN_NODE_TIMEOUT {
                return Err(layers.refuse(name, format!("give at least {MIN_NODE_TIMEOUT:?}")));
            }
        }
        Ok(config)
    }
}

pub(crate) fn state_dir(layers: &Layers<'_>) -> Option<PathBuf> {
    let under = |variable, rest| Some(PathBuf::from(layers.variable(variable)?).join(rest));
    let usual =
        || under("XDG_STATE_HOME", "reknit").or_else(|| under("HOME", ".local/state/reknit"));
    layers.path("state-dir").or_else(usual)
}

fn etcd(layers: &Layers<'_>) -> Result<Etcd, Error> {
    let conf = layers.get("rdzv-conf", values::key_values)?.unwrap_or_default();
    let checked = |path: &str| pem(path).map(|_| path.to_owned());
    let [ca, cert, key] =
        ETCD_FILES.map(|(name, keys)| match keys.iter().find_map(|key| conf.get(*key)) {
            Some(path) if layers.given(name).is_none() => {
                checked(path).map(Some).map_err(|problem| layers.refuse("rdzv-conf", problem))
            }
            _ => layers.get(name, checked),
        });
    let files = TlsFiles { ca: ca?, cert: cert?, key: key? };
    if files.key.is_some() && files.cert.is_none() {
        return Err(layers.refuse("etcd-key", "give --etcd-cert with it"));
    }
    let credentials = layers.get("etcd-auth-file", credentials)?;
    if credentials.as_ref().is_some_and(|credentials| credentials.user.is_none()) {
        return Err(layers.refuse("etcd-auth-file", "the file must hold USER:PASSWORD"));
    }
    Ok(Etcd { files, credentials })
}

fn reboot(layers: &Layers<'_>) -> Result<Option<RebootAction>, Error> {
    let evicts = layers.switch("reboot-kubernetes")?;
    let names = REBOOT_ACTIONS.into_iter().filter(|&name| evicts || name != "reboot-kubernetes");
    let mut given = names.filter_map(|name| Some((name, layers.text(name)?)));
    let Some((name, text)) = given.next() else { return Ok(None) };
    if let Some((second, _)) = given.next() {
        return Err(
            layers.refuse(second, format!("--{name} is given too; give only one reboot action"))
        );
    }
    if name == "reboot-command" {
        return Ok(Some(RebootAction::Command(text)));
    } else if evicts && !layers.switch("kubernetes")? {
        return Err(layers.refuse(name, "it is for an agent in a pod; give --kubernetes too"));
    } else if evicts {
        return Ok(Some(RebootAction::Kubernetes));
    }
    let url = values::url(text.trim()).map_err(|problem| layers.refuse(name, problem))?;
    let (credentials, ca) =
        (layers.get("reboot-auth-file", credentials)?, layers.get("reboot-ca", pem)?);
    Ok(Some(RebootAction::Http { url, is_redfish: name == "reboot-redfish", credentials, ca }))
}
