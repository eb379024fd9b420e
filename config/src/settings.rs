//! Every setting, once: its flag, its variables and its key in a file all come from this table.

use clap::{Arg, ArgAction};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// One of torchrun's, which `PET_*` also sets.
    Torchrun,
    Run,
    /// For `reknit run` and `reknit agent` alike.
    Both,
    Agent,
}

#[derive(Debug)]
pub(crate) struct Setting {
    pub(crate) name: &'static str,
    /// What the value is called in the help. Empty for a switch.
    value: &'static str,
    pub(crate) scope: Scope,
    heading: &'static str,
    help: &'static str,
}

macro_rules! settings {
    ($($heading:literal { $($scope:ident $name:literal $value:literal $help:literal,)* })*) => {
        &[$($(Setting {
            name: $name, value: $value, scope: Scope::$scope, heading: $heading, help: $help,
        },)*)*]
    };
}

pub(crate) const SETTINGS: &[Setting] = settings! {
    "Size" {
        Torchrun "nproc-per-node" "N" "Workers on this node: a number, auto, cpu, gpu or xpu [default: 1]",
        Torchrun "nnodes" "N|MIN:MAX" "Nodes in the job; this release runs on one [default: 1]",
    }
    "Recovery" {
        Both "on-failure" "ACTION" "auto, scale-in, repair, restart or stop [default: auto]",
        Both "max-restarts" "N" "How often all workers may be started again [default: 0]",
        Both "join-timeout" "TIME" "How long a joiner may take to reach the loop [default: 10m]",
        Both "events" "FILE" "Append events to this file, as JSON Lines",
        Run "no-warm-start" "" "Start every worker as a new interpreter, not from the template",
    }
    "What runs" {
        Torchrun "module" "" "Run SCRIPT as a module, as `python -m` does",
        Torchrun "no-python" "" "Run SCRIPT as a program of its own",
        Torchrun "run-path" "" "Run SCRIPT as a Python file, whatever -m and --no-python say",
        Run "python" "PATH" "The interpreter [default: PYTHON_EXEC, or that of reknit's own environment]",
        Torchrun "role" "NAME" "The workers' ROLE_NAME [default: default]",
        Torchrun "virtual-local-rank" "" "Show each worker only its own GPU, as LOCAL_RANK 0",
        Torchrun "numa-binding" "MODE" "Bind workers to CPUs near their GPU: node, socket, exclusive or core-complex",
    }
    "Meeting" {
        Torchrun "standalone" "" "A job of its own on this node, on a free port",
        Torchrun "master-addr" "HOST" "The workers' MASTER_ADDR [default: 127.0.0.1]",
        Torchrun "master-port" "PORT" "The workers' MASTER_PORT [default: a free one]",
        Torchrun "local-addr" "HOST" "This node's address, where the backend is not static",
        Torchrun "node-rank" "N" "This node's number, with the static backend [default: 0]",
        Torchrun "rdzv-backend" "NAME" "static, c10d, etcd or etcd-v2 [default: static]",
        Torchrun "rdzv-endpoint" "HOST:PORT" "Where the nodes meet",
        Torchrun "rdzv-id" "ID" "The job's name [default: a random one]",
        Torchrun "rdzv-conf" "KEY=VALUE,..." "Further settings of the meeting",
    }
    "Lifetime" {
        Torchrun "signals-to-handle" "LIST" "Signals that are passed on and stop the job [default: SIGTERM,SIGINT,SIGHUP,SIGQUIT]",
        Torchrun "shutdown-timeout" "TIME" "How long workers have before SIGKILL [default: 30s]",
        Run "agent" "SOCKET" "Be only the runner, for the `reknit agent` at this socket",
        Run "agent-timeout" "TIME" "How long that agent may stay away [default: 60s]",
        Agent "socket" "PATH" "The Unix socket at which runners find this agent",
    }
    "Logs" {
        Torchrun "log-dir" "DIR" "Where log files go",
        Torchrun "redirects" "STREAMS" "Send to files: 0 none, 1 stdout, 2 stderr, 3 both, or per rank as 0:1,1:2",
        Torchrun "tee" "STREAMS" "As --redirects, and also show them with a prefix",
        Torchrun "local-ranks-filter" "LIST" "Show only the output of these local ranks",
        Torchrun "log-line-prefix-template" "TEXT" "The prefix for --tee, with ${role_name}, ${rank}, ${local_rank} and ${hostname}",
        Torchrun "duplicate-stdout-filters" "LIST" "Copy teed lines that hold one of these to filtered_stdout.log",
        Torchrun "duplicate-stderr-filters" "LIST" "Copy teed lines that hold one of these to filtered_stderr.log",
    }
    "Accepted from torchrun, with no effect" {
        Torchrun "monitor-interval" "SECONDS" "Exits are seen at once",
        Torchrun "exit-barrier-timeout" "SECONDS" "One node waits for no other",
        Torchrun "start-method" "METHOD" "Workers are forked from the template, or see --no-warm-start",
        Torchrun "logs-specs" "NAME" "Python plug-ins are not loaded",
        Torchrun "event-log-handler" "NAME" "Python plug-ins are not loaded; see --events",
    }
};

impl Setting {
    pub(crate) fn find(name: &str) -> &'static Self {
        SETTINGS.iter().find(|setting| setting.name == name).expect("a name from the table")
    }

    pub(crate) fn is_switch(&self) -> bool {
        self.value.is_empty()
    }

    /// For a setting that does nothing, the reason.
    pub(crate) fn why_unused(&self) -> Option<&'static str> {
        self.heading.starts_with("Accepted").then_some(self.help)
    }

    pub(crate) fn key(&self) -> String {
        self.name.replace('-', "_")
    }

    /// The variables that set it, strongest first.
    pub(crate) fn variables(&self) -> Vec<String> {
        let pet = self.scope == Scope::Torchrun || self.name == "max-restarts";
        let prefixes: &[&str] = if pet { &["REKNIT", "PET"] } else { &["REKNIT"] };
        let mut names: Vec<String> = prefixes
            .iter()
            .map(|prefix| format!("{prefix}_{}", self.key().to_uppercase()))
            .collect();
        names.extend(match self.name {
            "python" => Some("PYTHON_EXEC".into()),
            "log-line-prefix-template" => Some("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE".into()),
            "shutdown-timeout" => Some("TORCH_ELASTIC_SHUTDOWN_TIMEOUT".into()),
            _ => None,
        });
        names
    }

    pub(crate) fn flag(&self) -> Arg {
        let mut flag =
            Arg::new(self.name).long(self.name).help(self.help).help_heading(self.heading);
        if self.key() != self.name {
            flag = flag.alias(self.key());
        }
        if matches!(self.name, "module" | "redirects" | "tee") {
            flag = flag.short(self.name.chars().next());
        }
        if self.is_switch() {
            flag.action(ArgAction::SetTrue)
        } else {
            flag.value_name(self.value).allow_negative_numbers(true)
        }
    }
}

pub(crate) fn config_flag() -> Arg {
    Arg::new("config").long("config").value_name("FILE").help("Read settings from this YAML file")
}
