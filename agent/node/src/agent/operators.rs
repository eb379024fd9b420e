//! The session's part in operators' commands: requests to the leader, and a drill's partition.

use std::collections::HashMap;
use std::rc::Rc;

use reknit_network::peers::Pipe;
use reknit_protocol::agent::{Input, Output};
use reknit_protocol::{News, Reply};
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::{oneshot, watch};

use super::Session;
use crate::operator;
use crate::status_cache::{Petition, Reach};

#[derive(Default)]
pub(super) struct Operators {
    requests: u64,
    waiting: HashMap<u64, oneshot::Sender<Reply>>,
    /// During a partition, what has come from other agents and what is to go out. It passes when
    /// the partition heals, as what TCP sends again would.
    held: Option<(Vec<Input>, Vec<Output>)>,
}

impl Operators {
    pub(super) fn is_cut_off(&self) -> bool {
        self.held.is_some()
    }

    /// Gives the output back unless a partition holds it.
    pub(super) fn pass(&mut self, output: Output) -> Option<Output> {
        use Output::{Dial, Doubt, HangUp, Send, Write};
        match (&mut self.held, &output) {
            (Some((_, held)), Write { .. } | Doubt | Dial(..) | Send(..) | HangUp(_)) => {
                held.push(output)
            }
            _ => return Some(output),
        }
        None
    }

    pub(super) fn on_reply(&mut self, number: u64, reply: Reply) {
        self.waiting.remove(&number).map(|waiting| waiting.send(reply));
    }
}

impl Session<'_> {
    /// Gives what operators ask, and how many partitions they hold.
    pub(super) fn open_to_operators(&self) -> (UnboundedReceiver<Petition>, watch::Receiver<u32>) {
        let ((petitions, queue), cluster) = (mpsc::unbounded_channel(), self.cluster.as_ref());
        let reach = Reach {
            petitions,
            network: cluster.map(|cluster| (cluster.trust.clone(), cluster.partitions.clone())),
            is_standalone: self.host.is_standalone,
            hosts_store: cluster.is_some_and(|cluster| cluster.server.is_some()),
            can_reboot: cluster.is_some_and(|cluster| cluster.rebooter.is_some()),
            refuses_drills: self.host.defaults.borrow().node.refuses_drills,
        };
        self.host.status_cache.attach(self.node.clone(), reach);
        (queue, cluster.map_or(watch::channel(0).1, |cluster| cluster.partitions.subscribe()))
    }

    pub(super) fn on_operator(&self, pipe: Pipe) {
        tokio::task::spawn_local(operator::attend(pipe, Rc::clone(&self.host.status_cache)));
    }

    pub(super) fn on_petition(&mut self, petition: Petition) {
        match petition {
            Petition::Ask(..)
                if !self.agent.has_leader() || self.operators.is_cut_off() || self.has_quit => {}
            Petition::Ask(request, reply) => {
                let Operators { requests, waiting, .. } = &mut self.operators;
                *requests += 1;
                waiting.retain(|_, reply| !reply.is_closed());
                waiting.insert(*requests, reply);
                let news = News::Request(*requests, request);
                self.handle(Input::News(news));
            }
            Petition::ToRunner(message) => drop(self.to_runner.send(message)),
            Petition::Reexamine => {
                self.handle(Input::News(self.host.health.bar().map_or(News::Well, News::Unwell)))
            }
            Petition::ToLeader(news) => self.handle(Input::News(news)),
        }
    }

    pub(super) fn on_network(&mut self, input: Input) {
        match &mut self.operators.held {
            Some((held, _)) => held.push(input),
            None => self.handle(input),
        }
    }

    pub(super) fn on_partitions(&mut self, count: u32) {
        if count > 0 {
            self.operators.held.get_or_insert_default();
        } else if let Some((inputs, outputs)) = self.operators.held.take() {
            outputs.into_iter().for_each(|output| self.carry_out(output));
            inputs.into_iter().for_each(|input| self.handle(input));
        }
    }
}
