//! What the runner does when its agent speaks, goes and comes back.

use std::sync::Arc;

use reknit_events::Entry;
use reknit_network::peers;
use reknit_protocol::runner::Input;
use reknit_protocol::{
    self as protocol, Event, FromAgent, Introduction, Outcome, Plan, Register, ToAgent,
};
use tokio::time::Instant;

use super::Dispatcher;
use crate::runner::agent_link::AgentMessage;

impl Dispatcher {
    pub(super) fn on_agent(&mut self, news: AgentMessage) {
        match news {
            AgentMessage::Up(outbox) => {
                let register = Register {
                    job: self.job.name().to_owned(),
                    has_id: self.job.config.job.is_some(),
                    is_supervised: self.job.is_supervised(),
                    node: self.job.node(),
                    is_named: self.job.introduction.get().is_some(),
                    seats: self.job.seats,
                    overrides: self.job.config.overrides,
                    file: self.job.config.file.clone(),
                    rendezvous: self.job.config.rendezvous.clone(),
                    plan: self.runner.plan().cloned(),
                };
                if self.runner.outcome().is_none() {
                    let _ = outbox.send(ToAgent::Register(Box::new(register)));
                }
                self.is_introduced = false;
                (self.agent, self.agent_deadline) = (Some(outbox), None);
                if std::mem::take(&mut self.agent_was_lost) {
                    self.console.say("the agent is back");
                    self.log.write(Entry::AgentBack);
                }
            }
            AgentMessage::Down => {
                self.agent = None;
                self.release_all();
                if self.runner.outcome().is_none() && self.job.config.agent.is_some() {
                    let timeout = self.job.config.agent_timeout;
                    self.console.say(format!(
                        "the agent is gone; the workers live on, and it has {timeout:?} to return"
                    ));
                    self.log.write(Entry::AgentLost);
                    (self.agent_deadline, self.agent_was_lost) =
                        (Some(Instant::now() + timeout), true);
                }
            }
            AgentMessage::Hopeless(problem)
                if self.agent_was_lost && self.job.config.agent.is_some() =>
            {
                // A right agent may yet replace this one, so the workers get their full time.
                if self.complaint.replace(problem.clone()).is_none() {
                    self.console.say(problem);
                }
            }
            AgentMessage::Hopeless(problem) if self.job.config.agent.is_some() => {
                self.end(Outcome::BadInput(problem))
            }
            AgentMessage::Hopeless(problem) => self.complain(problem),
            AgentMessage::Message(FromAgent::Refused(reason)) => {
                self.is_refused = true;
                let who = if self.is_introduced { "the leader" } else { "the agent" };
                self.end(Outcome::BadInput(format!("{who} refuses: {reason}")))
            }
            AgentMessage::Message(FromAgent::Introduction(introduction)) => {
                self.on_introduction(introduction)
            }
            AgentMessage::Message(FromAgent::Report) => {
                // The notices that wait to be sent are all part of the snapshot.
                self.settle();
                let node_snapshot = self.runner.hand_over();
                self.tell_agent(ToAgent::NodeSnapshot(node_snapshot));
            }
            AgentMessage::Message(FromAgent::Remark(line)) => self.console.say(line),
            AgentMessage::Message(FromAgent::Record(entry)) => self.log.write_json(&entry),
            AgentMessage::Message(FromAgent::Plan(plan)) => self.on_plan(plan),
            AgentMessage::Message(FromAgent::Order(order)) => {
                if matches!(order, protocol::Order::Departed(_)) {
                    self.expect_remaining_workers();
                }
                self.is_refused |= !self.job_has_ended
                    && matches!(order, protocol::Order::End(Outcome::BadInput(_)));
                self.handle(Input::Order(order));
            }
            // The runner has logged it itself, which no change of leader can lose.
            AgentMessage::Message(
                FromAgent::Event(Event::WorkerStarted { .. } | Event::Remarked(_))
                | FromAgent::Reply(..),
            ) => {}
            AgentMessage::Message(FromAgent::Strike(strike)) => self.on_strike(strike),
            AgentMessage::Message(FromAgent::Leave(reason)) => self.on_leave(&reason),
            AgentMessage::Message(FromAgent::Event(event)) => self.on_event(event),
        }
    }

    fn on_introduction(&mut self, introduction: Introduction) {
        self.is_introduced = true;
        self.tell_devices();
        if self.job.introduction.set(introduction).is_ok() {
            self.runner.rename(self.job.node());
            self.log.rename(self.job.name());
            if let Some(host) = self.job.host() {
                self.log
                    .write(Entry::NodeNamed { node: self.job.node().clone(), host: host.into() });
            }
        }
        self.drain
            .into_iter()
            .for_each(|(signal, _)| self.tell_leader(protocol::News::Drain(signal)));
    }

    fn on_plan(&mut self, plan: Arc<Plan>) {
        if let (Some(host), None) = (self.job.host(), &self.workers.interface) {
            let mut hosts = plan
                .blocks
                .iter()
                .flat_map(|block| &block.node)
                .map(|contact| &contact.address.host);
            self.workers.interface = peers::interface(
                host,
                hosts.find(|other| *other != host).map_or("", |other| other),
            );
        }
        self.log.tell(&Event::Plan(Arc::clone(&plan)));
        self.handle(Input::Plan(plan));
    }

    /// What an agent misses before its introduction, it learns from the snapshot.
    pub(super) fn tell_leader(&self, news: protocol::News) {
        if self.is_introduced {
            self.tell_agent(ToAgent::News(news));
        }
    }

    pub(super) fn tell_devices(&self) {
        if let Some(names) = self.watch.devices.as_ref().filter(|_| self.is_introduced) {
            self.tell_agent(ToAgent::Devices(names.iter().cloned().collect()));
        }
    }

    fn tell_agent(&self, message: ToAgent) {
        if let Some(agent) = &self.agent {
            let _ = agent.send(message);
        }
    }

    pub(super) fn check_agent(&mut self, now: Instant) {
        if self.agent_deadline.take_if(|deadline| *deadline <= now).is_some() {
            let config = &self.job.config;
            let socket = config.agent.clone().unwrap_or_default();
            self.complain(format!(
                "no agent has answered at {} for {:?}; start `reknit agent` there, or raise --agent-timeout",
                socket.display(),
                config.agent_timeout
            ));
        }
    }
}
