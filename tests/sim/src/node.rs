//! One made-up node: it joins the real agent, runner and workers to the channels.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use reknit_policies::{PolicyPlanner, Rulebook};
use reknit_protocol::agent::{self, Agent, FIRST_GUEST};
use reknit_protocol::runner::{self, Runner};
use reknit_protocol::{
    Address, Cause, Contact, Exit, FromAgent, HealthIssue, Holder, JobConfig, LinkId, News, NodeId,
    Notice, Order, Outcome, Plan, Profile, RunId, Signal, Timeouts, ToRunner, ToWorker, Welcome,
    WorkerId,
};

use crate::faults::Later;
use crate::network::{Channel, Host, Lane, Message, STORE};
use crate::script::Script;
use crate::snapshots::Memory;
use crate::store::Store;
use crate::world::World;

#[derive(Default)]
pub(crate) struct Node {
    pub(crate) agent: Option<Agent<PolicyPlanner>>,
    pub(crate) instance: u32,
    /// For each link: the other host, the instance of its agent, and its number for the link.
    pub(crate) links: BTreeMap<LinkId, (Host, u32, LinkId)>,
    pub(crate) runner: Option<Runner>,
    pub(crate) processes: BTreeMap<WorkerId, Option<Script>>,
    pub(crate) memory: Memory,
    pub(crate) is_draining: bool,
    pub(crate) health_issue: Option<HealthIssue>,
    /// What it has on disk from before a reboot.
    pub(crate) intent: Option<(RunId, u32)>,
}

pub(crate) fn name(host: Host) -> NodeId {
    NodeId::new(&format!("node-{host}"))
}

pub(crate) fn host_of(node: &NodeId) -> Host {
    node.as_str()["node-".len()..].parse().expect("a name that `name` made")
}

pub(crate) fn killed(signal: Signal) -> Exit {
    Exit::Failure(Cause::Killed { signal })
}

impl World {
    pub(crate) fn boot(&mut self, host: Host) {
        self.nodes[host].runner = Some(Runner::new(name(host), Duration::from_secs(30)));
        self.start_agent(host);
    }

    pub(crate) fn start_agent(&mut self, host: Host) {
        let (scenario, instance) = (self.scenario, self.rng.u32(1..));
        let node = &mut self.nodes[host];
        let (Some(runner), None) = (&node.runner, &node.agent) else { return };
        let job_config = JobConfig {
            min_nodes: scenario.min_nodes,
            max_nodes: scenario.max_nodes,
            on_failure: scenario.on_failure,
            during_reboot: scenario.during_reboot,
            max_restarts: Some(1000),
            mesh: scenario.mesh,
            only_checks: false,
        };
        let is_alone = scenario.max_nodes == 1;
        let contact = Contact {
            node: name(host),
            address: Address { host: host.to_string(), port: 0 },
            data_port: 0,
            instance: if is_alone { 0 } else { instance },
        };
        let (run, wants) = node.intent.take().unzip();
        let settings = agent::Settings {
            profile: Profile {
                contact,
                seats: scenario.seats_per_node,
                wants,
                job_config,
                can_reboot: true,
                policy: 0,
            },
            timeouts: Timeouts { last_call: Duration::from_millis(200), ..Timeouts::default() },
            new_run: RunId(u64::from(instance) << 16),
            run,
            plan: runner.plan().cloned(),
            store_advice: "the store".into(),
            if_finished: agent::IfFinished::BeginAnew,
            is_large: scenario.is_large,
        };
        if is_alone {
            self.store = Store::anew(runner.plan());
        }
        let planner = PolicyPlanner::new(job_config, Rulebook::default());
        (node.agent, node.instance) = (Some(Agent::new(planner, settings, self.now)), instance);
        self.send(host, STORE, Lane::Store, Message::Read { instance });
        if self.nodes[host].is_draining {
            self.tell_agent(host, agent::Input::News(News::Drain(Signal::TERM)));
        }
        if let Some(health_issue) = self.nodes[host].health_issue.clone() {
            self.tell_agent(host, agent::Input::News(News::Unwell(health_issue)));
        }
    }

    /// What the agent had written arrives, up to a point. A machine that loses power closes nothing.
    pub(crate) fn stop_agent(&mut self, host: Host, closes: bool, loses_messages: bool) {
        self.nodes[host].agent = None;
        let is_its = |c: &Channel| c.from == host && matches!(c.lane, Lane::Peer(_) | Lane::Store);
        let is_alone = self.scenario.max_nodes == 1;
        self.network.cut(is_its, |n| {
            if is_alone {
                0
            } else if loses_messages {
                self.rng.usize(..=n)
            } else {
                n
            }
        });
        let to_runner = Channel { from: host, to: host, lane: Lane::ToRunner };
        self.network.cut(|channel| *channel == to_runner, |n| self.rng.usize(..=n));
        while !self.network.is_idle(to_runner) {
            let message = self.network.take(to_runner);
            self.deliver(to_runner, message);
        }
        for (peer, instance, link) in std::mem::take(&mut self.nodes[host].links).into_values() {
            if closes {
                self.send_peer(
                    host,
                    (peer, instance, link),
                    agent::Input::Closed { link, refused: false },
                );
            }
        }
    }

    pub(crate) fn power_off(&mut self, host: Host, closes: bool) {
        self.nodes[host].runner = None;
        self.stop_agent(host, closes, true);
        self.network.cut(|channel| channel.from == host && channel.to == host, |_| 0);
        self.network.paused.remove(&host);
        self.nodes[host].memory.clear();
        (self.nodes[host].processes, self.nodes[host].is_draining) = (BTreeMap::new(), false);
    }

    fn send_peer(
        &mut self,
        host: Host,
        (peer, instance, link): (Host, u32, LinkId),
        input: agent::Input,
    ) {
        self.send(host, peer, Lane::Peer(link), Message::Agent(instance, input));
    }

    pub(crate) fn tell_agent(&mut self, host: Host, input: agent::Input) {
        self.send(host, host, Lane::ToAgent, Message::Agent(self.nodes[host].instance, input));
    }

    pub(crate) fn on_dial(
        &mut self,
        Channel { from, to, .. }: Channel,
        instances: (u32, u32),
        link: LinkId,
    ) {
        let dialler = (from, instances.0, link);
        if self.nodes[to].agent.is_none() || self.nodes[to].instance != instances.1 {
            if self.nodes[to].runner.is_some() || self.rng.bool() {
                self.send_peer(to, dialler, agent::Input::Closed { link, refused: true });
            }
        } else if self.nodes[from].instance == instances.0 && self.nodes[from].agent.is_some() {
            self.guests += 1;
            let guest = LinkId(FIRST_GUEST.0 + self.guests);
            self.nodes[from].links.insert(link, (to, instances.1, guest));
            self.nodes[to].links.insert(guest, dialler);
            self.send_peer(to, dialler, agent::Input::Connected(link));
            self.drive_agent(to, agent::Input::Accepted(guest));
        }
    }

    pub(crate) fn drive_agent(&mut self, host: Host, input: agent::Input) {
        let Some(agent) = &mut self.nodes[host].agent else { return };
        let followed = agent.follows_the_ledger();
        agent.handle(input, self.now);
        let (leads, follows) = (agent.is_leading(), agent.follows_the_ledger());
        let instance = self.nodes[host].instance;
        if follows && !followed {
            self.send(host, STORE, Lane::Store, Message::Read { instance });
        }
        while let Some(output) = self.nodes[host].agent.as_mut().and_then(Agent::poll) {
            match output {
                agent::Output::Write { expected, ledger } => {
                    self.send(
                        host,
                        STORE,
                        Lane::Store,
                        Message::Write { instance, expected, ledger },
                    );
                }
                agent::Output::Doubt => self.send(host, STORE, Lane::Store, Message::Doubt),
                agent::Output::Read => {
                    self.send(host, STORE, Lane::Store, Message::Read { instance })
                }
                agent::Output::Dial(link, address) => {
                    let peer: Host = address.host.parse().expect("an address from `start_agent`");
                    let leader = self.store.ledger().map(|ledger| &ledger.leader);
                    let to = leader
                        .filter(|l| l.address == address)
                        .map_or(self.nodes[peer].instance, |l| l.instance);
                    self.send(
                        host,
                        peer,
                        Lane::Peer(link),
                        Message::Dial { from: instance, to, link },
                    );
                }
                agent::Output::Send(link, message) => {
                    if let Some(&peer) = self.nodes[host].links.get(&link) {
                        self.send_peer(host, peer, agent::Input::Message(peer.2, message));
                    }
                }
                agent::Output::HangUp(link) => {
                    if let Some(peer) = self.nodes[host].links.remove(&link) {
                        self.send_peer(
                            host,
                            peer,
                            agent::Input::Closed { link: peer.2, refused: false },
                        );
                    }
                }
                agent::Output::ToRunner(FromAgent::Event(event)) => {
                    if leads {
                        self.trace(format_args!("{host} tells {event:?}"));
                        self.events.push(event);
                    }
                }
                agent::Output::ToRunner(message) => {
                    self.send(host, host, Lane::ToRunner, Message::FromAgent(message));
                }
                agent::Output::Reboot(..) if self.rng.u8(..5) == 0 => {
                    self.tell_agent(host, agent::Input::News(News::RebootFailed("no".into())));
                }
                agent::Output::Reboot(run, block) => {
                    self.nodes[host].intent = Some((run, block));
                    self.within(3, Later::Crash(host));
                }
                agent::Output::Check => {
                    let result = self.nodes[host]
                        .health_issue
                        .as_ref()
                        .map_or(Ok(()), |a| Err(a.to_string()));
                    self.tell_agent(host, agent::Input::News(News::Checked(result)));
                }
                agent::Output::Pair(test)
                    if self.network.connects(host, host_of(&test.peer.node)) =>
                {
                    self.tell_agent(host, agent::Input::News(News::Paired(test.round, Ok(()))));
                }
                agent::Output::Pair(_) => {}
            }
        }
    }

    pub(crate) fn on_from_agent(&mut self, host: Host, message: FromAgent) {
        match message {
            FromAgent::Report => {
                let Some(runner) = &mut self.nodes[host].runner else { return };
                let node_snapshot = runner.hand_over();
                self.tell_agent(host, agent::Input::NodeSnapshot(node_snapshot));
            }
            FromAgent::Plan(plan) => {
                self.store.assert_has(&plan);
                self.drive_runner(host, runner::Input::Plan(plan));
            }
            FromAgent::Order(order) => self.drive_runner(host, runner::Input::Order(order)),
            FromAgent::Refused(reason) => panic!("a node is refused: {reason}"),
            _ => {}
        }
    }

    pub(crate) fn drive_runner(&mut self, host: Host, input: runner::Input) {
        let Some(runner) = &mut self.nodes[host].runner else { return };
        runner.handle(input, self.now);
        while let Some(output) = self.nodes[host].runner.as_mut().and_then(Runner::poll) {
            match output {
                runner::Output::Launch(launch) => {
                    let worker = launch.holder.worker;
                    let is_new = self.started.insert((launch.start.run, worker));
                    assert!(is_new, "worker {worker} is started twice");
                    self.nodes[host].processes.insert(worker, None);
                    let has_job = runner::Input::Message(worker, ToRunner::Notice(Notice::HasJob));
                    self.drive_runner(host, has_job);
                    let connected = Message::Runner(runner::Input::Connected(worker));
                    self.send(host, host, Lane::FromWorker(worker), connected);
                }
                runner::Output::Signal(worker, signal) => self.end(host, worker, killed(signal)),
                runner::Output::ToWorker(worker, message) => {
                    self.send(host, host, Lane::ToWorker(worker), Message::Worker(worker, message));
                }
                runner::Output::ToLeader(worker, notice) => {
                    self.tell_agent(host, agent::Input::News(News::Notice(worker, notice)));
                }
                runner::Output::Saved => self.tell_agent(host, agent::Input::News(News::Saved)),
                runner::Output::DropSnapshots => self.nodes[host].memory.clear(),
                runner::Output::Exit(outcome) => self.on_exit(host, outcome),
                _ => {}
            }
        }
    }

    fn on_exit(&mut self, host: Host, outcome: Outcome) {
        assert!(self.nodes[host].processes.is_empty(), "invariant 9: workers are left behind");
        self.trace(format_args!("{host} exits: {outcome:?}"));
        let was_drained = self.nodes[host].is_draining && matches!(outcome, Outcome::Stopped(_));
        // A stop does not wait for the store, so one that is cut off cannot learn of another end.
        let is_outdated = matches!(outcome, Outcome::Stopped(_))
            && !(self.network.connects(host, STORE) && self.network.connects(STORE, host))
            && self.store.ledger().is_some_and(|ledger| ledger.ended.is_some());
        self.nodes[host].runner = None;
        self.stop_agent(host, true, false);
        self.power_off(host, true);
        if was_drained {
            self.within(40, Later::Boot(host));
        } else if !is_outdated {
            self.outcomes.push(outcome);
        }
    }

    pub(crate) fn on_to_worker(&mut self, host: Host, worker: WorkerId, message: ToWorker) {
        let Some(process) = self.nodes[host].processes.get_mut(&worker) else { return };
        match (message, process) {
            (ToWorker::Welcome(welcome), script) => {
                let plan = match welcome {
                    Welcome::Founder(plan) => Some(*plan),
                    Welcome::Joiner { record: Some(_), .. } => None,
                    // Its record has gone with the state, so it is refused.
                    Welcome::Joiner { .. } if self.scenario.snapshots.is_some() => {
                        let cause = Cause::JoinRefused { reason: "no record".into() };
                        return self.end(host, worker, Exit::Failure(cause));
                    }
                    Welcome::Joiner { .. } => panic!("a joiner gets no record of set-up"),
                };
                *script = Some(Script::new(worker, plan, &self.scenario));
            }
            (ToWorker::Plan(plan), Some(script)) => {
                script.worker.handle_plan(Arc::unwrap_or_clone(plan))
            }
            (ToWorker::Halt(epoch), Some(script)) => script.worker.handle_halt(epoch),
            (ToWorker::SetAside(_), Some(script)) => script.worker.handle_set_aside(),
            (ToWorker::Save(told), Some(script)) => script.on_save(told),
            (ToWorker::SaveSnapshot(id), Some(script)) => script.worker.handle_save_snapshot(id),
            (ToWorker::Exit { saves }, Some(script)) => script.saves_at_exit = Some(saves),
            (ToWorker::GoOn(epoch), Some(script)) => script.goes_on = Some(epoch),
            (ToWorker::Release, Some(script)) => script.worker.handle_release(),
            _ => {}
        }
        self.drain_worker(host, worker);
        self.wake(host, worker);
    }

    pub(crate) fn wake(&mut self, host: Host, worker: WorkerId) {
        if self.network.is_idle(Channel { from: host, to: host, lane: Lane::Move(worker) }) {
            self.send(host, host, Lane::Move(worker), Message::Move(worker));
        }
    }

    pub(crate) fn on_move(&mut self, host: Host, worker: WorkerId) {
        let Some(mut script) = self.nodes[host].processes.get_mut(&worker).and_then(Option::take)
        else {
            return;
        };
        let mut status_cache = std::mem::take(&mut self.status_cache);
        let posts = status_cache.posts();
        let mut memory = std::mem::take(&mut self.nodes[host].memory);
        let reach = |plan: &Plan, holder: &Holder| self.reaches(plan, holder, host);
        let moved = script.advance(&mut status_cache, &mut memory, &reach);
        self.nodes[host].memory = memory;
        let has_posted = status_cache.posts() != posts;
        self.status_cache = status_cache;
        self.nodes[host].processes.insert(worker, Some(script));
        self.drain_worker(host, worker);
        if has_posted {
            self.wake_all();
        } else if moved {
            self.wake(host, worker);
        }
    }

    /// A tunnel lives as long as the agents that the plan names at both of its ends.
    fn reaches(&self, plan: &Plan, holder: &Holder, to: Host) -> bool {
        let from = host_of(&holder.node);
        let is_same_agent = |host: Host| {
            let node = &self.nodes[host];
            let mut contacts = plan.blocks.iter().flat_map(|block| &block.node);
            node.agent.is_some() && contacts.any(|contact| contact.instance == node.instance)
        };
        from == to
            || self.network.connects(from, to)
                && is_same_agent(from)
                && is_same_agent(to)
                && !self.cut_tunnels.contains(&((plan.start.run, plan.epoch), from, to))
    }

    fn drain_worker(&mut self, host: Host, worker: WorkerId) {
        let Some(Some(script)) = self.nodes[host].processes.get_mut(&worker) else { return };
        self.fewest_replicas = script.sizes.drain(..).fold(self.fewest_replicas, usize::min);
        let (is_done, has_raised) = (script.is_done(), script.has_raised());
        assert!(
            !is_done || script.state.len() as u64 == self.scenario.steps,
            "invariant 4: it ends early"
        );
        let mut said = std::mem::take(&mut script.said);
        said.extend(std::iter::from_fn(|| script.worker.poll()).map(ToRunner::Notice));
        for message in said {
            let is_record = matches!(message, ToRunner::Record(..));
            let input = runner::Input::Message(worker, message);
            // The shim waits until the runner has its record.
            if is_record {
                self.drive_runner(host, input);
            } else {
                self.send(host, host, Lane::FromWorker(worker), Message::Runner(input));
            }
        }
        if is_done {
            self.end(host, worker, Exit::Success);
        } else if has_raised {
            self.end(host, worker, Exit::Failure(Cause::Exited { code: 1, raised: None }));
        }
    }

    pub(crate) fn end(&mut self, host: Host, worker: WorkerId, exit: Exit) {
        if self.nodes[host].processes.remove(&worker).is_some() {
            let exited = Message::Runner(runner::Input::Exited(worker, exit));
            self.send(host, host, Lane::Exit(worker), exited);
        }
    }

    /// The end of the grace period that SIGTERM began.
    pub(crate) fn end_drain(&mut self, host: Host) {
        if self.nodes[host].is_draining {
            let end = Order::End(Outcome::Stopped(Signal::TERM));
            self.drive_runner(host, runner::Input::Order(end));
        }
    }
}
