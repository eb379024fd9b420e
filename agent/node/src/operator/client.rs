//! Finds a job's agents on this node, and calls them.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use reknit_base::error::{Doing, Error};
use reknit_network::link;
use reknit_protocol::{NodeId, Reply, Request, wire};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use super::{Call, Identity, SOCKET_PREFIX};
use crate::status_cache::{Status, Told};

/// How long an agent may take to say who it is, and over any other call.
const INTRODUCTION: Duration = Duration::from_secs(3);
const CALL: Duration = Duration::from_secs(15);

pub struct Operator {
    identity: Identity,
    /// The job's nodes on this machine, of which there are several only when it is tried out there.
    pub nodes: Vec<NodeId>,
    /// Those that are still worth a call, best first.
    sockets: RefCell<VecDeque<String>>,
}

/// One agent's events, as they come.
pub struct Feed(UnixStream);

impl Feed {
    /// None once the agent's job is over, or the agent is gone. Not to be cancelled halfway.
    pub async fn next(&mut self) -> Option<Told> {
        link::read(&mut self.0).await.ok().flatten()
    }
}

async fn open(name: &str) -> Result<(UnixStream, Option<Identity>), link::Error> {
    let mut stream = UnixStream::connect(format!("\0{name}")).await?;
    wire::agree(wire::VERSIONS, link::greet(&mut stream).await?.versions)?;
    let identity = exchange(&mut stream, &Call::Who).await?;
    Ok((stream, identity))
}

async fn exchange<T: DeserializeOwned>(
    stream: &mut UnixStream,
    call: &Call,
) -> Result<T, link::Error> {
    link::write(stream, call).await?;
    tokio::time::timeout(CALL, link::read(stream)).await.map_err(std::io::Error::from)?
}

/// Each agent's socket and job, by node, and why the others were passed over.
async fn survey() -> Result<(Vec<(String, Identity)>, BTreeSet<String>), Error> {
    let ask = |name: String| async move {
        let who = async { Ok(open(&name).await?.1) };
        match tokio::time::timeout(INTRODUCTION, who).await {
            Ok(Ok(Some(identity))) => Ok((name, identity)),
            Ok(Ok(None)) => Err("an agent here waits for its runner".to_owned()),
            Ok(Err(link::Error::Wire(error))) => {
                Err(format!("an agent here cannot be used: {error}"))
            }
            Ok(Err(_)) => {
                Err("an agent here may be another user's, so try as that user or root".into())
            }
            Err(_) => Err("an agent here does not answer".into()),
        }
    };
    let names = link::abstract_sockets(SOCKET_PREFIX).doing("list this node's sockets")?;
    let (mut agents, mut others) = (Vec::new(), BTreeSet::new());
    for answer in names.into_iter().map(ask).collect::<JoinSet<_>>().join_all().await {
        answer.map_or_else(|why| _ = others.insert(why), |agent| agents.push(agent));
    }
    agents.sort_by(|(_, a), (_, b)| a.node.cmp(&b.node));
    Ok((agents, others))
}

impl Identity {
    /// Two jobs may have one name, and then only this tells them apart.
    fn long_name(&self) -> String {
        format!("{}@{:08x}", self.job, self.run.unwrap_or_default().0 as u32)
    }

    /// `other` was found earlier, perhaps before its run had begun.
    fn is_same_job(&self, other: &Self) -> bool {
        self.job == other.job && (self.run == other.run || other.run.is_none())
    }
}

impl Operator {
    pub async fn find(wanted: Option<&str>) -> Result<Self, Error> {
        let (all, others) = survey().await?;
        let list = |agents: &[(String, Identity)]| {
            let name = |it: &Identity| {
                let is_shared =
                    agents.iter().any(|(_, other)| other.job == it.job && other.run != it.run);
                format!("`{}`", if is_shared { it.long_name() } else { it.job.clone() })
            };
            Vec::from_iter(agents.iter().map(|(_, it)| name(it)).collect::<BTreeSet<_>>())
                .join(", ")
        };
        let is_wanted =
            |it: &Identity| wanted.is_none_or(|name| name == it.job || name == it.long_name());
        let agents: Vec<_> = all.iter().filter(|(_, it)| is_wanted(it)).cloned().collect();
        let Some((_, identity)) = agents.iter().max_by_key(|(_, it)| it.run).cloned() else {
            let job = wanted.map_or_else(|| "no job".into(), |name| format!("no job named {name}"));
            let hint = match (all.is_empty(), Vec::from_iter(others).join("; ")) {
                (false, _) => format!("there is {}", list(&all)),
                (true, others) if others.is_empty() => "run this on a node of the job".into(),
                (true, others) => others,
            };
            return Err(Error::Failed(format!("{job} of yours runs on this node; {hint}")));
        };
        if agents.iter().any(|(_, other)| other.long_name() != identity.long_name()) {
            return Err(Error::WrongCall(format!(
                "several jobs run on this node; give --job one of {}",
                list(&agents)
            )));
        }
        let (sockets, nodes): (VecDeque<_>, _) =
            agents.into_iter().map(|(name, it)| (name, it.node)).unzip();
        let operator = Self { identity, nodes, sockets: sockets.into() };
        if operator.nodes.len() > 1 {
            // This puts one that hears the leader first.
            operator.status().await?;
        }
        Ok(operator)
    }

    pub fn job(&self) -> &str {
        &self.identity.job
    }

    /// An agent that has started again has another socket, so this may look once more.
    async fn connect(&self) -> Result<UnixStream, Error> {
        for is_last_try in [false, true] {
            let known = self.sockets.borrow().clone();
            for name in known {
                // An agent keeps its socket from one job to the next.
                if let Ok(Ok((stream, Some(identity)))) =
                    tokio::time::timeout(INTRODUCTION, open(&name)).await
                    && identity.is_same_job(&self.identity)
                {
                    return Ok(stream);
                }
                self.sockets.borrow_mut().retain(|other| *other != name);
            }
            if !is_last_try {
                let ours =
                    survey().await?.0.into_iter().filter(|(_, it)| it.is_same_job(&self.identity));
                let mut names: Vec<_> = ours.map(|(name, _)| name).collect();
                fastrand::shuffle(&mut names);
                self.sockets.replace(names.into());
            }
        }
        Err(self.is_gone())
    }

    fn is_gone(&self) -> Error {
        Error::Failed(format!("job {} no longer has an agent on this node", self.job()))
    }

    /// After a none, the next call goes to another agent if there is one.
    async fn call<T: DeserializeOwned>(
        &self,
        call: Call,
        is_whole: fn(&T) -> bool,
    ) -> Result<Option<T>, Error> {
        let answer = exchange::<Option<T>>(&mut self.connect().await?, &call).await.ok().flatten();
        if !answer.as_ref().is_some_and(is_whole) {
            let mut sockets = self.sockets.borrow_mut();
            let tried = sockets.pop_front();
            sockets.extend(tried);
        }
        Ok(answer)
    }

    pub async fn status(&self) -> Result<Status, Error> {
        let mut found = None;
        for _ in 0..self.nodes.len() {
            found =
                self.call(Call::Status, |it: &Status| it.cluster_status.is_some()).await?.or(found);
            found = match found {
                Some(status @ Status { cluster_status: Some(_), .. }) => return Ok(status),
                other => other,
            };
        }
        found.ok_or_else(|| self.is_gone())
    }

    /// None if no leader answers.
    pub async fn ask(&self, request: Request) -> Result<Option<Reply>, Error> {
        self.call(Call::Ask(request), |_| true).await
    }

    /// A connection to that node's agent, on which `call` has been made.
    pub async fn reach(&self, node: Option<&NodeId>, call: &Call) -> Result<UnixStream, Error> {
        let (mut stream, broke) = (self.connect().await?, |_| self.is_gone());
        if let Some(node) = node {
            let answer: Result<(), String> =
                exchange(&mut stream, &Call::Via(node.clone())).await.map_err(broke)?;
            answer.map_err(Error::Failed)?;
        }
        link::write(&mut stream, call).await.map_err(broke)?;
        Ok(stream)
    }

    /// The events that the node's agent remembers, and those to come.
    pub async fn follow(&self, node: Option<&NodeId>) -> Result<(Vec<Told>, Feed), Error> {
        let (mut stream, mut recent) = (self.reach(node, &Call::Follow).await?, Vec::new());
        loop {
            match tokio::time::timeout(CALL, link::read(&mut stream)).await {
                Ok(Ok(Some(told))) => recent.push(told),
                Ok(Ok(None)) => return Ok((recent, Feed(stream))),
                _ => return Err(self.is_gone()),
            }
        }
    }
}
