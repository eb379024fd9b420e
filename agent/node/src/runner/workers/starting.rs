//! Starts workers: forked from the template while there is one, and otherwise cold.

use std::io;
use std::os::fd::AsFd;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use reknit_config::ProgramKind;
use reknit_protocol::{Action, Start, WorkerId};
use rustix::process::Pid;
use tokio::time::Instant;

use super::{Change, Workers};
use crate::runner::environment::{self, Surroundings};
use crate::runner::output::{self, Tail};
use crate::runner::process::{self, Process, Status};
use crate::runner::template::{self, Template};
use crate::runner::tree;

/// How long the template may take over its imports, or over a fork, before it is given up.
const TEMPLATE_TIMEOUT: Duration = Duration::from_secs(600);
/// How many forks may be asked for at once. More would fill the template's socket.
const MAX_FORKS: usize = 16;

pub(super) enum Mode {
    /// Nothing is known of the script yet, or the last template has died.
    Unknown,
    Importing(Template, Instant),
    Warm {
        template: Template,
        has_torch: bool,
    },
    Cold,
}

impl Workers {
    pub(super) fn template_deadline(&self) -> Option<Instant> {
        match self.mode {
            Mode::Importing(_, deadline) => Some(deadline),
            _ => self.forking.first().map(|&(_, asked)| asked + TEMPLATE_TIMEOUT),
        }
    }

    pub fn on_template(&mut self, news: template::TemplateMessage) {
        match (news, std::mem::replace(&mut self.mode, Mode::Cold)) {
            (
                template::TemplateMessage::Ready { has_job, adapter, warm, has_torch, remark },
                Mode::Importing(template, _),
            ) => {
                self.has_job = has_job;
                let config = &self.job.config;
                if config.is_rehearsal && config.program.kind == ProgramKind::Script && !has_job {
                    let problem = "a rehearsal needs a reknit.Job, and the script names none";
                    return self.changes.push_back(Change::Refused(problem.into()));
                }
                if let Some(adapter) = adapter {
                    self.console.say(format!("this script uses the Trainer of {adapter}, so a fault stops every worker; with --adapter {adapter} the others would keep training"));
                } else if let Some(action @ (Action::Auto | Action::ScaleIn | Action::Repair)) =
                    self.job.config.overrides.on_failure
                    && !has_job
                {
                    self.console.say(format!("--on-failure {action} needs a reknit.Job, and none was found in the script; without one, a fault means a restart"));
                }
                remark.into_iter().for_each(|remark| self.console.say(remark));
                if has_torch {
                    self.store_addresss.serve_again(&template);
                }
                if warm {
                    self.mode = Mode::Warm { template, has_torch };
                }
            }
            (template::TemplateMessage::Refused(message), _) => {
                return self.changes.push_back(Change::Refused(message));
            }
            (template::TemplateMessage::Gone, Mode::Importing(..)) => {
                self.console.say(
                    "the template did not get through the script's imports, so workers start cold",
                );
            }
            (template::TemplateMessage::Gone, Mode::Warm { .. }) => {
                // Its store has died with it, and the port must not go unanswered.
                self.mode = Mode::Unknown;
                if self.store_addresss.is_served_here() {
                    self.start_template();
                }
                self.queued.extend(self.forking.drain(..).map(|(worker, _)| worker));
            }
            (template::TemplateMessage::Forked { worker, pid }, mode) => {
                self.mode = mode;
                self.forking.retain(|&(forking, _)| forking != worker);
                let adopted = Pid::from_raw(pid.max(0))
                    .ok_or_else(|| io::Error::other("the template cannot fork"));
                if let Err(error) = adopted.and_then(|pid| self.adopt(worker, pid, true)) {
                    self.fail_to_start(worker, &error);
                }
                self.reap_orphans();
            }
            (_, mode) => self.mode = mode,
        }
        self.start_queued();
    }

    pub(super) fn start_template(&mut self) {
        let template = self
            .job
            .python
            .as_ref()
            .map(|python| Template::start(&self.job, python, self.waker.clone()));
        self.mode = match template {
            Some(Ok(template)) => Mode::Importing(template, Instant::now() + TEMPLATE_TIMEOUT),
            _ => Mode::Cold,
        };
    }

    pub(super) fn start_queued(&mut self) {
        if matches!(self.mode, Mode::Unknown) && !self.queued.is_empty() {
            self.start_template();
        }
        while matches!(self.mode, Mode::Warm { .. } | Mode::Cold)
            && self.forking.len() < MAX_FORKS
            && self.held_until.is_none()
            && let Some(id) = self.queued.pop_front_if(|id| {
                self.workers
                    .get(id)
                    .is_none_or(|worker| self.store_addresss.can_start(&worker.launch))
            })
        {
            if let Err(error) = self.start(id) {
                self.fail_to_start(id, &error);
            }
        }
    }

    /// It counts as a worker that failed at once, so that the policy decides what follows.
    fn fail_to_start(&mut self, id: WorkerId, error: &io::Error) {
        let Some(mut worker) = self.workers.remove(&id) else { return };
        let seat = worker.launch.holder.seat;
        let problem = format!("cannot start the worker for seat {seat}: {error}");
        self.console.say(&problem);
        worker.tails = Some(["", &problem].map(Tail::saying));
        self.changes.push_back(worker.ended(None, Status::Code(126)));
    }

    fn start(&mut self, id: WorkerId) -> io::Result<()> {
        let Some(launch) = self.workers.get(&id).map(|worker| worker.launch.clone()) else {
            return Ok(());
        };
        let (job, scratch) = (Rc::clone(&self.job), self.scratch(id));
        tracing::debug!(seat = launch.holder.seat.0, phase = "start", "starting a worker");
        std::fs::create_dir_all(&scratch)?;
        self.sweep_before(launch.start);
        let server = if let Mode::Warm { template, has_torch: true } = &self.mode {
            Some(template)
        } else {
            None
        };
        let store_address = self.store_addresss.provide(&job, &launch, server)?;
        if job.host().is_some() && launch.holder.seat.0 == 0 && !launch.joiner {
            self.changes.push_back(Change::Hosting(id, store_address.clone()));
        }
        let logs = self.logs.open(&job, &launch)?;
        let (interface, error_file) = (self.interface.as_deref(), &logs.error_file);
        let around = Surroundings {
            store_address: &store_address,
            interface,
            error_file,
            scratch: &scratch,
        };
        let variables = environment::own(&job, &launch, &around);
        let args = environment::arguments(&job, launch.local_rank());
        let ((stdout, stdout_tail), (stderr, stderr_tail)) =
            (output::open(logs.stdout)?, output::open(logs.stderr)?);
        self.workers.entry(id).and_modify(|worker| worker.tails = Some([stdout_tail, stderr_tail]));

        if let Mode::Warm { template, .. } = &self.mode {
            let changed =
                args.iter().enumerate().filter(|&(at, arg)| *arg != job.config.program.args[at]);
            let changed: Vec<_> =
                changed.map(|(at, arg)| (at, arg.to_string_lossy().into_owned())).collect();
            // A template that has just died is about to be reported, and this worker is then asked for again.
            let _ = template.fork(
                id,
                &variables,
                &changed,
                [io::stdin().as_fd(), stdout.as_fd(), stderr.as_fd()],
            );
            self.forking.push((id, Instant::now()));
            return Ok(());
        }
        let mut command = match &job.python {
            Some(python) => template::command(&job, python, "_reknit_start.py", &args),
            None => {
                let mut command = Command::new(&job.config.program.name);
                command.args(args);
                command
            }
        };
        command.envs(environment::shared(&job)).envs(variables).stdout(stdout).stderr(stderr);
        self.adopt(id, process::spawn(command)?, false)
    }

    fn adopt(&mut self, id: WorkerId, pid: Pid, warm: bool) -> io::Result<()> {
        let Some(worker) = self.workers.get_mut(&id) else { return Ok(()) };
        let process = Process::watch(pid, id, self.waker.clone()).inspect_err(|_| {
            let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
        })?;
        worker.signal.into_iter().for_each(|signal| process.signal(signal));
        self.changes.push_back(Change::Started {
            launch: worker.launch.clone(),
            pid: process.id(),
            warm,
            has_job: self.has_job,
        });
        worker.process = Some(process);
        Ok(())
    }

    /// What the last attempt left in sessions of its own would hold ports and memory.
    fn sweep_before(&mut self, start: Start) {
        if self.attempt.replace(start).is_some_and(|last| !last.is_same_attempt(start)) {
            let template = if let Mode::Warm { template, .. } = &self.mode {
                Some(template.pid)
            } else {
                None
            };
            tree::kill_all(template.as_slice(), tree::IN_PASSING);
        }
    }
}
