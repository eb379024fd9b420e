//! Where nodes meet, from torchrun's flags.

use std::collections::BTreeMap;

use reknit_protocol::{Address, Backend, Rendezvous, Timeouts};

use crate::layers::Layers;
use crate::{Error, values};

/// The name of a job of several nodes that has no `--rdzv-id`, as under torchrun.
pub const NO_ID: &str = "none";
pub(crate) const STORE_PORT: u16 = 29400;
const MASTER_PORT: u16 = 29500;
const ETCD_PORT: u16 = 2379;
const LOOPBACK: &str = "127.0.0.1";
const MAX_ENDPOINTS: usize = 16;

/// For each of our settings, the keys of `--rdzv-conf` by which torchrun's users give it.
pub(crate) const ETCD_FILES: [(&str, [&str; 2]); 3] = [
    ("etcd-ca", ["cacert", "ca_cert"]),
    ("etcd-cert", ["cert", "ssl_cert"]),
    ("etcd-key", ["key", "ssl_cert_key"]),
];

fn backend(layers: &Layers<'_>) -> Result<Backend, Error> {
    let names = ["static", "c10d", "etcd", "etcd-v2", "kubernetes"];
    Ok(match layers.get("rdzv-backend", |text| values::one_of("backend", text, &names))? {
        _ if layers.switch("standalone")? => Backend::Dynamic,
        None | Some("static") => Backend::Static,
        Some("c10d") => Backend::Dynamic,
        Some("kubernetes") => Backend::Kubernetes,
        Some(_) => Backend::Etcd,
    })
}

/// None where the job has one node.
pub(crate) fn among_nodes(
    layers: &Layers<'_>,
    remarks: &mut Vec<String>,
) -> Result<Option<Rendezvous>, Error> {
    let (min_nodes, max_nodes) = layers.get("nnodes", values::node_range)?.unwrap_or((1, 1));
    let (backend, standalone) = (backend(layers)?, layers.switch("standalone")?);
    let is_static = backend == Backend::Static;
    let node_rank = layers.get("node-rank", values::number)?.unwrap_or(0);
    if is_static && node_rank >= max_nodes {
        let last = max_nodes - 1;
        return Err(
            layers.refuse("node-rank", format!("with --nnodes {max_nodes}, give 0 to {last}"))
        );
    }
    if standalone && min_nodes > 1 {
        return Err(layers.refuse("nnodes", "--standalone runs one node; leave one of the two out"));
    }
    if standalone || max_nodes == 1 {
        return Ok(None);
    }
    if is_static && min_nodes < max_nodes {
        remarks.push(format!(
            "the static backend waits for all {max_nodes} nodes; give --rdzv-backend c10d to start with fewer"
        ));
    }

    let (endpoints, has_https) = match backend {
        Backend::Kubernetes => (Vec::new(), None),
        _ => endpoints(layers, backend)?,
    };
    if backend == Backend::Kubernetes {
        // The jobs of a namespace share one store.
        let unnamed = || {
            layers
                .refuse("rdzv-id", "the kubernetes backend needs one, to name the job's ConfigMaps")
        };
        layers.get("rdzv-id", values::kubernetes_name)?.ok_or_else(unnamed)?;
        if layers.given("rdzv-endpoint").is_some() {
            remarks.push(
                "--rdzv-endpoint is not contacted. The store is this pod's API server.".into(),
            );
        }
    }
    let mut conf =
        Conf { layers, keys: layers.get("rdzv-conf", values::key_values)?.unwrap_or_default() };
    let is_https =
        |text: &str| Ok(values::one_of("protocol", text, &["http", "https"])? == "https");
    let has_tls_file = ETCD_FILES.iter().fold(false, |found, (name, keys)| {
        let removed = keys.iter().filter_map(|key| conf.keys.remove(*key)).count();
        found || removed > 0 || layers.given(name).is_some()
    });
    let needs_tls = has_tls_file || layers.given("etcd-auth-file").is_some();
    let timeout = conf.take("timeout", values::duration)?;
    let defaults = Timeouts::default();
    let rendezvous = Rendezvous {
        job: layers.get("rdzv-id", values::name)?.unwrap_or_else(|| NO_ID.into()),
        min_nodes: if is_static { max_nodes } else { min_nodes },
        max_nodes,
        backend,
        endpoints,
        https: conf.take("protocol", is_https)?.or(has_https).unwrap_or(needs_tls),
        prefix: conf.take("etcd_prefix", values::name)?.unwrap_or_else(|| "/reknit".into()),
        node_rank: is_static.then_some(node_rank),
        local_addr: layers
            .text("local-addr")
            .map(|host| host.trim_matches(['[', ']', ' ']).to_owned()),
        is_host: conf.take("is_host", values::switch)?,
        timeout: conf
            .take("join_timeout", values::duration)?
            .or(timeout)
            .unwrap_or(defaults.rendezvous),
        last_call: conf.take("last_call_timeout", values::duration)?.unwrap_or(defaults.last_call),
    };
    for key in conf.keys.keys() {
        let is_about_liveness = key.starts_with("keep_alive") || key.starts_with("heartbeat");
        let hint = if is_about_liveness { "See --node-timeout" } else { "See --help for the keys" };
        remarks.push(format!("--rdzv-conf {key} has no effect here. {hint}."));
    }
    Ok(Some(rendezvous))
}

struct Conf<'a> {
    layers: &'a Layers<'a>,
    keys: BTreeMap<String, String>,
}

impl Conf<'_> {
    fn take<T>(
        &mut self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let parsed = self.keys.remove(key).map(|text| parse(&text)).transpose();
        parsed.map_err(|problem| self.layers.refuse("rdzv-conf", format!("{key}: {problem}")))
    }
}

/// The store's addresses, and whether they were written with https, if with either scheme.
fn endpoints(layers: &Layers<'_>, backend: Backend) -> Result<(Vec<Address>, Option<bool>), Error> {
    let refuse = |problem: &str| layers.refuse("rdzv-endpoint", problem);
    let mut https = None;
    let mut endpoints = Vec::new();
    for text in layers.text("rdzv-endpoint").iter().flat_map(|list| list.split(',')).map(str::trim)
    {
        let text = match text.split_once("://") {
            Some((scheme, rest)) if backend == Backend::Etcd => {
                let scheme =
                    values::one_of("scheme", scheme, &["http", "https"]).map_err(|e| refuse(&e))?;
                https = https.max(Some(scheme == "https"));
                rest.trim_end_matches('/')
            }
            Some(_) => return Err(refuse("only etcd takes a URL; write it as HOST:PORT")),
            None => text,
        };
        let (host, port) = values::endpoint(text).map_err(|problem| refuse(&problem))?;
        let port = match (port, backend) {
            (Some(port), _) => port,
            (None, Backend::Static) => return Err(refuse("the static backend needs HOST:PORT")),
            (None, Backend::Etcd) => ETCD_PORT,
            (None, _) => STORE_PORT,
        };
        endpoints.push(Address { host, port });
    }
    let place = if endpoints.is_empty() { "master-port" } else { "rdzv-endpoint" };
    match (endpoints.len(), backend) {
        (0, Backend::Static) => endpoints.push(Address {
            host: layers
                .text("master-addr")
                .as_deref()
                .unwrap_or(LOOPBACK)
                .trim_matches(['[', ']', ' '])
                .into(),
            port: layers.get("master-port", values::port)?.unwrap_or(MASTER_PORT),
        }),
        (0, _) => {
            return Err(refuse(
                "several nodes need a place to meet; give the same HOST:PORT on every node",
            ));
        }
        (1, _) | (..=MAX_ENDPOINTS, Backend::Etcd) => {}
        _ => return Err(refuse(&format!("only etcd takes a list, of {MAX_ENDPOINTS} at most"))),
    }
    if endpoints.iter().any(|endpoint| endpoint.port == 0) {
        return Err(layers.refuse(
            place,
            "several nodes cannot meet at port 0; give a port that all nodes know",
        ));
    }
    Ok((endpoints, https))
}

/// The address and port at which the workers of a job of one node meet.
pub(crate) fn on_one_node(
    layers: &Layers<'_>,
    remarks: &mut Vec<String>,
) -> Result<(String, u16), Error> {
    if layers.get("rdzv-conf", values::key_values)?.is_some() {
        remarks.push("--rdzv-conf has no effect here. One node waits for no other.".into());
    }
    let port = layers.get("master-port", values::port)?;
    let loopback = || LOOPBACK.to_owned();
    if backend(layers)? != Backend::Static {
        if !layers.switch("standalone")? && layers.given("rdzv-endpoint").is_some() {
            remarks.push("--rdzv-endpoint is not contacted. One node has no other to meet.".into());
        }
        return Ok((layers.text("local-addr").unwrap_or_else(loopback), 0));
    }
    Ok(match layers.get("rdzv-endpoint", values::endpoint)? {
        Some((host, Some(port))) => (host, port),
        Some((_, None)) => {
            return Err(layers.refuse("rdzv-endpoint", "the static backend needs HOST:PORT"));
        }
        None => (
            layers.text("master-addr").or(layers.text("local-addr")).unwrap_or_else(loopback),
            port.unwrap_or(0),
        ),
    })
}
