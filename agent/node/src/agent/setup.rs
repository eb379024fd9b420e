//! Gets an agent ready for a job: its name, its store, its listeners, and its return from a reboot.

use std::time::Duration;

use reknit_base::error::{Doing, Error};
use reknit_config::{JobSecret, NO_ID, NodeConfig};
use reknit_network::kubernetes::Api;
use reknit_network::link;
use reknit_network::peers::{self, Hosting, Links, Plane, Service, Site, Trust};
use reknit_protocol::agent::{LARGE_JOB, Settings};
use reknit_protocol::{
    Action, Address, Backend, Contact, JobConfig, News, NodeId, Overrides, Profile, Register,
    Rendezvous, RunId, Timeouts, wire,
};
use reknit_store::server::Server;
use reknit_store::{EmbeddedStore, EtcdStore, KubernetesStore, MemoryStore};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;
use tokio::time::Instant;

use super::finished;
use super::ledger::LedgerClient;
use crate::health::{Depth, Health};
use crate::kubernetes::shared_secret;
use crate::reboot::Rebooter;

/// How long the store may be missing before the user is told of the wait.
const QUIET_WAIT: Duration = Duration::from_secs(3);

/// What an agent was started with. A runner's overrides and its rendezvous outrank these.
#[derive(Clone, Default)]
pub struct Defaults {
    pub overrides: Overrides,
    pub rendezvous: Option<Rendezvous>,
    pub node: NodeConfig,
    /// The agent serves `reknit check`.
    pub only_checks: bool,
}

impl Defaults {
    /// The job's `--rdzv-id`. `reknit check` may be run any number of times under one.
    pub(super) fn id_of<'a>(&'a self, register: &'a Register) -> Option<&'a str> {
        let id = match register.rendezvous.as_ref().or(self.rendezvous.as_ref()) {
            Some(rendezvous) => Some(&*rendezvous.job),
            None => register.has_id.then_some(&*register.job),
        };
        id.filter(|id| *id != NO_ID && !self.only_checks)
    }

    /// Equal on nodes with equal policies.
    pub(super) fn checksum(&self) -> u64 {
        twox_hash::XxHash3_64::oneshot(format!("{:?}", self.node.rules).as_bytes())
    }
}

/// What only a job of several nodes has.
pub struct Cluster {
    pub job: String,
    pub store_name: String,
    pub links: Links,
    pub plane: Plane,
    pub server: Option<Server>,
    pub rebooter: Option<Rebooter>,
    pub trust: Trust,
    pub partitions: watch::Sender<u32>,
    /// For the tunnels.
    pub patience: watch::Sender<Duration>,
}

pub struct Ready {
    pub settings: Settings,
    pub ledger: LedgerClient,
    pub cluster: Option<Cluster>,
}

pub async fn prepare(
    register: Register,
    defaults: &Defaults,
    health: &Health,
    news: UnboundedSender<News>,
    say: impl Fn(String) + Clone + Send + Sync + 'static,
) -> Result<Ready, Error> {
    let config = &defaults.node;
    let rendezvous = register.rendezvous.as_ref().or(defaults.rendezvous.as_ref());
    let mut settings = alone(&register, defaults);
    if settings.profile.job_config.on_failure == Action::Reboot
        && (config.reboot.is_none() || rendezvous.is_none())
    {
        say(match rendezvous {
            Some(_) => "this node has no reboot action, so its workers are repaired in place; see --reboot-command",
            None => "the only node of a job is never rebooted, since its state would be lost",
        }.into());
    }
    // Workers that are running already must not wait for a check.
    let check = async |depth| match register.plan {
        None if !defaults.only_checks => health.check(depth, config.timeouts.check).await,
        _ => Ok(()),
    };
    let Some(rendezvous) = rendezvous else {
        // No other node could stand in, so a bad device counts only once the workers use it.
        health.set_devices(Some(Vec::new()));
        check(Depth::Quick).await.map_err(|problem| {
            Error::Failed(format!(
                "this node has failed its check: {problem}; `reknit check` shows more"
            ))
        })?;
        return Ok(Ready {
            settings,
            ledger: LedgerClient::start(MemoryStore::default(), ""),
            cluster: None,
        });
    };
    let api = || {
        let missing = "the kubernetes backend is for an agent in a pod; give --kubernetes too";
        let pod = config.exporters.pod.clone().unwrap_or(Err(missing.into()));
        pod.and_then(Api::new).map_err(Error::WrongCall)
    };
    let rendezvous = &match rendezvous.backend {
        Backend::Kubernetes => Rendezvous { endpoints: vec![api()?.pod.api], ..rendezvous.clone() },
        _ => rendezvous.clone(),
    };
    if rendezvous.endpoints.is_empty()
        || rendezvous.min_nodes == 0
        || rendezvous.min_nodes > rendezvous.max_nodes
    {
        return Err(Error::WrongCall(
            "the runner's settings for the rendezvous make no sense".into(),
        ));
    }
    reknit_base::runtime::raise_file_limit();

    let rebooter = Rebooter::new(config, rendezvous)?;
    let intent = rebooter.as_ref().map(Rebooter::returned).transpose()?.flatten();
    match check(if intent.is_some() { Depth::Full } else { Depth::Quick }).await {
        Err(problem) => say(format!(
            "this node has failed its check, and takes no seats until it passes: {problem}"
        )),
        Ok(()) if intent.is_some() => {
            say("this node is back from its reboot, and has passed its check".into())
        }
        Ok(()) => {}
    }
    let patience = if register.plan.is_some() { config.timeouts.store } else { rendezvous.timeout };
    let secret = match (&config.secret, &config.kubernetes_secret) {
        (JobSecret::Usual(_), Some(name)) => {
            JobSecret::Given(shared_secret(&api()?, name, patience).await?, None)
        }
        (given, _) => given.clone(),
    };
    let trust = Trust::new(&secret, say.clone())?;
    let (server, store) = start_store(rendezvous, config, &trust, &say).await?;

    let (store_name, store_advice) = describe_store(rendezvous);
    let site =
        find_site(rendezvous, &store, patience, &store_name, &say).await.map_err(|error| {
            Error::Failed(format!(
                "this node has waited {patience:?} for {store_name} ({error}); {store_advice}"
            ))
        })?;
    if !trust.has_secret() && rebooter.is_some() && !site.is_loopback() {
        return Err(Error::WrongCall(
            "with no secret, anyone on the network could have this node rebooted; leave --insecure out".into(),
        ));
    }
    if !trust.has_secret() {
        say("the job has no secret, so whoever can reach its ports can join, read or stop it (--insecure)".into());
    }

    let listen =
        || site.listen(0).and_then(|listener| Ok((listener.local_addr()?.port(), listener)));
    let ((port, for_agents), (data_port, for_data)) =
        (listen().doing("listen")?, listen().doing("listen")?);
    let instance = random() as u32;
    let suffix = rendezvous
        .node_rank
        .map_or_else(|| format!("{:04x}", instance >> 16), |rank| rank.to_string());
    let node = match &intent {
        _ if register.is_named || config.name.is_some() => settings.profile.contact.node.clone(),
        Some(intent) => intent.node.clone(),
        None => NodeId::new(&format!("{}/{suffix}", register.node)),
    };
    let Settings { profile, timeouts, .. } = &mut settings;
    profile.contact = Contact {
        node: node.clone(),
        address: Address { host: site.host.clone(), port },
        data_port,
        instance,
    };
    profile.wants = intent.as_ref().map(|intent| intent.block).or(rendezvous.node_rank);
    profile.can_reboot = rebooter.is_some();
    (profile.job_config.min_nodes, profile.job_config.max_nodes) =
        (rendezvous.min_nodes, rendezvous.max_nodes);
    timeouts.node = timeouts.node.max(Timeouts::NODE_FOR_EACH * rendezvous.max_nodes);
    (timeouts.rendezvous, timeouts.last_call) = (rendezvous.timeout, rendezvous.last_call);
    settings.is_large = rendezvous.max_nodes > LARGE_JOB;
    settings.run = intent.map(|intent| intent.run);
    settings.store_advice = format!("{store_name}; {store_advice}");

    let prefix = format!("{}/{}", rendezvous.prefix.trim_end_matches('/'), rendezvous.job);
    let ledger = match rendezvous.backend {
        Backend::Etcd => {
            let etcd = EtcdStore::new(&store, rendezvous.https, &config.etcd);
            LedgerClient::start(
                etcd.map_err(|problem| Error::WrongCall(format!("for etcd, {problem}")))?,
                &prefix,
            )
        }
        Backend::Kubernetes => LedgerClient::start(KubernetesStore::new(api()?), &rendezvous.job),
        _ => LedgerClient::start(EmbeddedStore::new(store[0].clone(), trust.clone()), &prefix),
    };
    let patience = watch::Sender::new(tunnel_patience(&settings.timeouts, true));
    let (partitions, held) = watch::channel(0);
    let plane = Plane::start(
        for_data,
        peers::tunnel::Options {
            node,
            trust: trust.clone(),
            encrypt: config.encrypt_data,
            patience: patience.subscribe(),
            cuts: news,
            partitions: held,
        },
    );
    let (plane, links) =
        (plane.doing("start a thread")?, Links::new(for_agents, trust.clone()).doing("listen")?);
    let cluster = Cluster {
        job: rendezvous.job.clone(),
        store_name,
        links,
        plane,
        server,
        rebooter,
        trust,
        partitions,
        patience,
    };
    Ok(Ready { settings, ledger, cluster: Some(cluster) })
}

/// A tunnel breaks only well after the leader would have given up a silent node.
pub(super) fn tunnel_patience(timeouts: &Timeouts, is_patient: bool) -> Duration {
    timeouts.node * 5 + timeouts.pause * u32::from(is_patient)
}

/// Starts the embedded store if that falls to this node, and gives the store's addresses.
async fn start_store(
    rendezvous: &Rendezvous,
    config: &NodeConfig,
    trust: &Trust,
    say: &dyn Fn(String),
) -> Result<(Option<Server>, Vec<Address>), Error> {
    let (hosting, store) = peers::host_store(rendezvous)?;
    let server = match hosting {
        Hosting::Elsewhere => None,
        Hosting::Here(listener) => {
            let address = listener.local_addr().doing("listen")?;
            let reach =
                if address.ip().is_loopback() { ", for nodes on this machine only" } else { "" };
            say(format!("this node hosts the store, at {address}{reach}"));
            Some(Server::start(
                listener,
                &rendezvous.endpoints[0].host,
                config.state_dir.as_deref(),
                trust.clone(),
            )?)
        }
        Hosting::Taken => match trust.connect(&store[0], Service::Store).await {
            Err(link::Error::Io(_) | link::Error::Wire(wire::Error::NotReknit)) => {
                return Err(Error::WrongCall(format!(
                    "cannot start the store: another program has port {}; stop it or choose another port, \
                     or if it is etcd, give --rdzv-backend etcd",
                    store[0].port
                )));
            }
            _ => None,
        },
    };
    Ok((server, store))
}

/// The settings for the only node of a job.
fn alone(register: &Register, defaults: &Defaults) -> Settings {
    let (overrides, config) = (register.overrides.or(defaults.overrides), &defaults.node);
    let job_config = JobConfig { only_checks: defaults.only_checks, ..overrides.job_config() };
    let given = config.name.as_deref().filter(|_| !register.is_named);
    let node = given.map_or_else(|| register.node.clone(), NodeId::new);
    let contact = Contact { node, address: Address::default(), data_port: 0, instance: 0 };
    let join = overrides.join_timeout.unwrap_or(config.timeouts.join);
    Settings {
        profile: Profile {
            contact,
            seats: register.seats,
            wants: None,
            job_config,
            can_reboot: false,
            policy: defaults.checksum(),
        },
        timeouts: Timeouts { join, ..config.timeouts },
        new_run: RunId(random()),
        run: None,
        is_large: false,
        plan: register.plan.clone(),
        store_advice: "the store".into(),
        if_finished: finished::answer(defaults.id_of(register), register.is_supervised),
    }
}

fn random() -> u64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    high ^ low
}

/// The store's name, and what helps when it is away.
fn describe_store(rendezvous: &Rendezvous) -> (String, &'static str) {
    let addresses =
        rendezvous.endpoints.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match rendezvous.backend {
        Backend::Etcd => (
            format!("etcd at {addresses}"),
            "check that most of its members run, and can be reached",
        ),
        Backend::Kubernetes => (
            format!("the Kubernetes API at {addresses}"),
            "check that the API server runs, and that no NetworkPolicy keeps this pod from it",
        ),
        _ => (
            format!("the store at {addresses}"),
            "check the address, and start reknit on that host, with the --state-dir that it had; for a job \
             to outlive that host, run `reknit store` on a host of its own, or give --rdzv-backend etcd",
        ),
    }
}

async fn find_site(
    rendezvous: &Rendezvous,
    store: &[Address],
    patience: Duration,
    name: &str,
    say: &dyn Fn(String),
) -> std::io::Result<Site> {
    let (began, mut has_told) = (Instant::now(), false);
    loop {
        let found = tokio::time::timeout(QUIET_WAIT, Site::find(rendezvous, store)).await;
        match found.map_err(Into::into).flatten() {
            Err(error) if began.elapsed() < patience => {
                if began.elapsed() >= QUIET_WAIT && !std::mem::replace(&mut has_told, true) {
                    say(format!("waiting for {name}: {error}"));
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            found => return found,
        }
    }
}
