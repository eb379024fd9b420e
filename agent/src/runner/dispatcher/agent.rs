//! What the runner does when its agent speaks, goes and comes back.

use reknit_protocol::runner::Input;
use reknit_protocol::{FromAgent, Outcome, Register, ToAgent};
use serde_json::json;
use tokio::time::Instant;

use super::Dispatcher;
use crate::runner::Job;
use crate::runner::agent_link::News;

impl Dispatcher {
    pub(super) fn on_agent(&mut self, news: News) {
        match news {
            News::Up(outbox) => {
                // The notices that wait to be sent are all part of the standing.
                self.settle();
                let Job { name, node, seats, config, .. } = &*self.job;
                let standing = self.runner.hand_over();
                let register = Register {
                    job: name.clone(),
                    node: node.clone(),
                    seats: *seats,
                    wishes: config.wishes,
                    standing,
                };
                if self.runner.outcome().is_none() {
                    let _ = outbox.send(ToAgent::Register(Box::new(register)));
                }
                (self.agent, self.agent_deadline) = (Some(outbox), None);
                if std::mem::take(&mut self.agent_was_lost) {
                    self.console.say("the agent is back");
                    self.log.write("agent_back", json!({}));
                }
            }
            News::Down => {
                self.agent = None;
                if self.runner.outcome().is_none() {
                    let timeout = self.job.config.agent_timeout;
                    self.console.say(format!(
                        "the agent is gone; the workers go on, and it has {timeout:?} to return"
                    ));
                    self.log.write("agent_lost", json!({}));
                    (self.agent_deadline, self.agent_was_lost) =
                        (Some(Instant::now() + timeout), true);
                }
            }
            News::Hopeless(problem) if self.agent_was_lost && self.job.config.agent.is_some() => {
                // A right agent may yet replace this one, so the workers get their full time.
                if self.complaint.replace(problem.clone()).is_none() {
                    self.console.say(problem);
                }
            }
            News::Hopeless(problem) if self.job.config.agent.is_some() => {
                self.end(Outcome::BadInput(problem))
            }
            News::Hopeless(problem) => self.complain(problem),
            News::Message(FromAgent::Refused(reason)) => {
                self.end(Outcome::BadInput(format!("the agent refuses: {reason}")))
            }
            News::Message(FromAgent::Plan(plan)) => self.handle(Input::Plan(plan)),
            News::Message(FromAgent::Order(order)) => self.handle(Input::Order(order)),
            News::Message(FromAgent::Event(event)) => self.on_event(event),
        }
    }

    pub(super) fn tell_agent(&self, message: ToAgent) {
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
