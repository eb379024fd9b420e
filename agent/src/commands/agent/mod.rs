//! `reknit agent`: serve runners at a socket, one job at a time, until signalled.
//! SIGHUP has it read its policy again.

mod own_runner;
mod socket;

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use clap::ArgMatches;
use reknit_base::console::Console;
use reknit_base::error::{Doing, Error, exit_code};
use reknit_config::{AgentConfig, Http};
use reknit_events::EventLog;
use reknit_network::link;
use reknit_node::agent::{self, Defaults, Host};
use reknit_node::exporters::Exporters;
use reknit_node::health::cgroup::OomWatcher;
use reknit_node::health::{self, Health};
use reknit_node::systemd::Manager;
use reknit_protocol::{Event, FromAgent, Outcome, Overrides, Register, ToAgent, Tunnel};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::sync::watch;

use self::own_runner::OwnRunner;
use self::socket::Socket;

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let config = AgentConfig::load(flags, &super::variable)?;
    if flags.get_flag("validate") {
        return super::block_on(validate(config));
    }
    super::block_on(serve(config, flags))
}

/// The steps of `serve` that can refuse a setting, but for those that take an address.
async fn validate(AgentConfig { mut node, events, .. }: AgentConfig) -> Result<u8, Error> {
    let console = Console::start().doing("start a thread")?;
    EventLog::open(events.as_ref(), "", &console)?;
    health::check_probes(&std::mem::take(&mut node.health.probes))?;
    Health::start(&node.health).await?;
    (node.exporters.http, node.exporters.pod) = (Http::Off, None);
    Exporters::start(&node.exporters, true, &console)?;
    super::print("the agent's settings can be used\n");
    Ok(0)
}

struct Daemon {
    config: RefCell<AgentConfig>,
    defaults: watch::Sender<Defaults>,
    /// It outlasts each job, so that a broken GPU is not given the next.
    health: Rc<Health>,
    exporters: Exporters,
    manager: Manager,
    /// Where the job that is being served takes its tunnels.
    serving: RefCell<Option<UnboundedSender<(Tunnel, OwnedFd)>>>,
    /// Hears when a job has been served, and how it has ended.
    served: UnboundedSender<Option<Outcome>>,
    console: Console,
}

fn defaults(AgentConfig { overrides, rendezvous, node, .. }: AgentConfig) -> Defaults {
    Defaults { overrides, rendezvous, node, only_checks: false }
}

async fn serve(config: AgentConfig, flags: &ArgMatches) -> Result<u8, Error> {
    let mut hang_up = signal(SignalKind::hangup()).doing("handle signals")?;
    let console = Console::start().doing("start a thread")?;
    let mut terminate = signal(SignalKind::terminate()).doing("handle signals")?;
    let mut interrupt = signal(SignalKind::interrupt()).doing("handle signals")?;
    // Opened once now, so that a bad path is refused before any job depends on this agent.
    EventLog::open(config.events.as_ref(), "", &console)?;
    if config.own_job.is_none() {
        config.remarks.iter().for_each(|remark| console.say(remark));
    } else if config.socket.parent() == config.node.state_dir.as_deref() {
        reknit_base::state::folder(config.node.state_dir.as_deref())?;
    }
    let health = Rc::new(Health::start(&config.node.health).await?);
    let socket = Socket::bind(&config.socket)?;
    let exporters = Exporters::start(&config.node.exporters, true, &console)?;
    let mut runner =
        config.own_job.as_ref().map(|job| OwnRunner::start(job, &config.socket)).transpose()?;
    for (source, why) in health.absent() {
        console.say(format!("health source {source} is skipped: {why}"));
    }
    console.say(format!("the agent listens at {}", config.socket.display()));
    let (manager, (served, mut ends)) =
        (Manager::start().doing("start a thread")?, mpsc::unbounded_channel());
    let (listening, serves_once) = (manager.clone(), config.serves_once);
    exporters
        .status_cache
        .listen(move |_, told, _| told.line.iter().for_each(|line| listening.status(line)));
    manager.status("waiting for a runner");
    manager.ready();
    let daemon = Rc::new(Daemon {
        defaults: watch::Sender::new(defaults(config.clone())),
        config: config.into(),
        health,
        exporters,
        manager: manager.clone(),
        serving: RefCell::default(),
        served,
        console: console.clone(),
    });
    // Once its own runner has ended, that one's exit code if it is known.
    let (mut own_code, mut outcome) = (None::<Option<u8>>, None);
    let code = loop {
        let own_end = async {
            match &mut runner {
                Some(runner) => (&mut runner.ended).await.ok().flatten(),
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            Some(ended) = ends.recv() => {
                if serves_once && daemon.config.borrow().own_job.is_none() {
                    break 0;
                }
                outcome = ended;
            }
            code = own_end => (own_code, runner) = (Some(code), None),
            _ = hang_up.recv() => {
                manager.reloading();
                let said = reload(&daemon, flags).map_err(|error| format!("the old policy stays in force: {error}"));
                said.as_ref().map_or_else(|line| console.warn(line), |line| console.say(line));
                manager.status(&said.unwrap_or_else(|line| line));
                manager.ready();
            }
            _ = terminate.recv() => break 0,
            _ = interrupt.recv() => match &runner {
                Some(runner) if runner.interrupt() => {}
                Some(_) => daemon.exporters.status_cache.leave("the agent has got SIGINT".into()),
                None => break own_code.flatten().unwrap_or(0),
            },
            stream = link::accept(&socket.listener) => drop(tokio::task::spawn_local(attend(stream, Rc::clone(&daemon)))),
        }
        if let Some(code) =
            own_code.filter(|_| daemon.serving.borrow().is_none() && ends.is_empty())
        {
            break code.unwrap_or(exit_code(outcome.as_ref().unwrap_or(&Outcome::Failed)));
        }
    };
    manager.stopping();
    if daemon.serving.borrow().is_some() {
        console.say(
            "the agent detaches; the workers live on, and their runner waits for the next agent",
        );
    } else {
        tokio::select! {
            () = daemon.exporters.flush() => {}
            _ = interrupt.recv() => {}
        }
    }
    console.flush();
    Ok(code)
}

fn reload(daemon: &Daemon, flags: &ArgMatches) -> Result<String, Error> {
    let (read, mut config) =
        (AgentConfig::load(flags, &super::variable)?, daemon.config.borrow_mut());
    if read.node.health.probes != config.node.health.probes {
        daemon.health.set_probes(&read.node.health.probes)?;
    }
    let Overrides { mesh, join_timeout, .. } = config.overrides;
    config.overrides = Overrides { mesh, join_timeout, ..read.overrides };
    config.node.rules = read.node.rules.clone();
    config.node.health.probes.clone_from(&read.node.health.probes);
    daemon.defaults.send_replace(defaults(config.clone()));
    let rest = if *config == read {
        ""
    } else {
        "; the other settings that have changed need the agent to start again"
    };
    Ok(format!("the policy is reloaded, with {}{rest}", super::config::summary(&read.node)))
}

async fn attend(mut stream: UnixStream, daemon: Rc<Daemon>) {
    let Daemon { serving, console, .. } = &*daemon;
    let mut oom_watcher = None;
    let first = async {
        match link::first_message(&mut stream).await? {
            ToAgent::OomCount => {
                oom_watcher = Some(OomWatcher::begin(link::receive_fd(&stream).await?))
            }
            message => return Ok(message),
        }
        tokio::time::timeout(link::PATIENCE, link::read(&mut stream))
            .await
            .map_err(std::io::Error::from)?
    };
    match first.await {
        Ok(ToAgent::Register(register)) if register.seats as usize <= reknit_comm::MAX_MEMBERS => {
            serve_job(stream, *register, oom_watcher, &daemon).await;
        }
        Ok(ToAgent::Tunnel(tunnel)) => {
            if let (Ok(socket), Some(tunnels)) =
                (link::receive_fd(&stream).await, &*serving.borrow())
            {
                let _ = tunnels.send((tunnel, socket));
            }
        }
        Ok(_) => console.say("a client was turned away: it did not register"),
        Err(error) => console.say(format!("a client was turned away: {error}")),
    }
}

async fn serve_job(
    mut stream: UnixStream,
    mut register: Register,
    oom_watcher: Option<OomWatcher>,
    daemon: &Daemon,
) {
    let (Daemon { serving, exporters, .. }, config) = (daemon, daemon.config.borrow().clone());
    // Its own runner shows all of this on the same screen.
    let console = &if config.own_job.is_some() { Console::mute() } else { daemon.console.clone() };
    if let Some((_, own)) =
        register.file.take().filter(|(path, _)| Some(path) == config.file.as_ref())
    {
        register.overrides = own;
    }
    let rendezvous = register.rendezvous.as_ref().or(config.rendezvous.as_ref());
    let job = rendezvous.map_or(&register.job, |rendezvous| &rendezvous.job).clone();
    let log = match EventLog::open(config.events.as_ref(), &job, console) {
        _ if serving.borrow().is_some() => {
            Err("it serves another job; give each job an agent of its own".into())
        }
        log => log.map_err(|error| error.to_string()),
    };
    let mut log = match log {
        Ok(log) => log,
        Err(reason) => return drop(link::write(&mut stream, &FromAgent::Refused(reason)).await),
    };
    let (sender, tunnels) = mpsc::unbounded_channel();
    serving.replace(Some(sender));
    let found = if register.plan.is_some() { "is running, and is taken over" } else { "starts" };
    let line = format!("job {job} {found}; its seats here: {}", register.seats);
    daemon.manager.status(&line);
    console.say(line);
    let tell = &mut |message: &FromAgent| match message {
        FromAgent::Event(Event::Ended(outcome)) => {
            console.say(format!("job {job} ends with exit code {}", exit_code(outcome)));
            log.ended(outcome, None);
        }
        FromAgent::Event(event) => log.tell(event),
        FromAgent::Plan(plan) => log.tell(&Event::Plan(plan.clone())),
        FromAgent::Record(entry) => log.write_json(entry),
        _ => {}
    };
    let (defaults, health) = (daemon.defaults.subscribe(), Rc::clone(&daemon.health));
    let (status_cache, stays) =
        (Rc::clone(&exporters.status_cache), !config.serves_once && config.own_job.is_none());
    let host = Host {
        defaults,
        health,
        console,
        status_cache,
        is_standalone: true,
        stays,
        oom_watcher,
        tell,
    };
    agent::serve(stream, register, tunnels, host).await;
    console.say(format!("the runner of job {job} has left"));
    serving.replace(None);
    let _ = daemon.served.send(exporters.end_job());
}
