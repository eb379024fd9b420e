//! Every setting, once: its flag, its variables and its key in a file all come from this table.

use clap::{Arg, ArgAction};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// One of torchrun's, which `PET_*` also sets.
    Torchrun,
    /// One of torchrun's that `reknit agent` takes too.
    Rendezvous,
    Run,
    /// For `reknit run` and `reknit agent` alike.
    Both,
    /// For whichever of the two holds the agent. A runner cannot pass these on.
    Node,
    Agent,
    /// For `reknit store` alone.
    Store,
    /// It has no flag.
    File,
}

#[derive(Debug)]
pub(crate) struct Setting {
    pub(crate) name: &'static str,
    /// What the value is called in the help. Empty for a switch.
    pub(crate) value: &'static str,
    pub(crate) scope: Scope,
    pub(crate) heading: &'static str,
    pub(crate) help: &'static str,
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
        Rendezvous "nnodes" "N|MIN:MAX" "Nodes in the job: it starts with at least MIN, and those beyond MAX are spares [default: 1]",
        Both "mesh" "NAME=SIZE,..." "The layout, slowest dimension first, as in dp=4,tp=2 [default: dp=auto]",
        Run "plane" "NAME" "What carries tensors: auto (NCCL for CUDA, native for the host), native or gloo [default: auto]",
    }
    "Recovery" {
        Both "on-failure" "ACTION" "auto, scale-in, repair, reboot, restart or stop [default: auto]",
        Run "adapter" "NAME" "Keep survivors running under a framework's own loop: auto, transformers, lightning or off [default: off]",
        Run "snapshot-memory" "SIZE|auto|off" "The most memory on this node for snapshots of state that has no replica [default: auto, what is free less a margin]",
        Run "snapshot-every" "N|auto" "Steps between two snapshots [default: auto, every step unless that would slow training]",
        Both "max-restarts" "N" "How often all workers may be started again [default: 0, or with checkpoints for as long as the job makes progress]",
        Both "join-timeout" "TIME" "How long a joiner may take to reach the loop, and a lost node's seats are kept [default: 10m]",
        Node "node-timeout" "TIME" "How long a node may be silent before it counts as lost [default: 1.8s]",
        Node "pause-timeout" "TIME" "How long a node or a worker may stand still where its loss would restart or end the job [default: 60s]",
        Node "store-timeout" "TIME" "How long a recovery may wait for the store or a leader [default: 5m]",
        Run "no-warm-start" "" "Start every worker as a new interpreter, not from the template",
    }
    "Policy" {
        Node "min-ranks" "N|N%" "The least size: with fewer ranks, the job waits for a repair [default: 1]",
        Node "no-scale-in" "" "Never go on with fewer ranks; wait for a repair instead",
        Node "no-reboot" "" "Never reboot a node, whatever a rule says",
        Node "max-reboots-at-once" "N|N%" "How many nodes may be away for a reboot at one time [default: 25%]",
        Node "cool-down" "TIME" "How long a node's first quarantine lasts [default: 1m]",
        Node "straggler-ratio" "X" "A straggler computes this many times as long as its peers [default: 1.5]",
        Node "straggler-window" "TIME" "And does so for this long [default: 30s]",
    }
    "Health" {
        Run "hang-timeout" "TIME|off" "How long a worker may make no progress [default: learned, from 30s]",
        Node "check-timeout" "TIME" "How long each test of the node check may take [default: 30s]",
        Node "kernel-log" "FILE|off" "Where to look for Xid codes and hardware errors [default: /dev/kmsg]",
        Node "sysfs" "DIR" "Where sysfs is mounted, for the state of InfiniBand ports [default: /sys]",
        Node "min-free-memory" "SIZE" "Warn when the node has less memory left [default: 64M]",
        Node "min-free-disk" "SIZE" "Warn when the working or the temporary folder has less room [default: 64M]",
    }
    "Seeing" {
        Both "events" "FILE" "Append events to this file, as JSON Lines",
        Both "events-max-size" "SIZE|off" "A full event log becomes FILE.1, and so on [default: 64M]",
        Both "events-keep" "N" "How many full event logs are kept [default: 4]",
        Node "http" "[HOST:]PORT|off" "Serve /healthz, /readyz, /metrics and /status, by default on loopback [default: 9477 for `reknit agent`, else off]",
        Node "public-status" "" "Serve /status, which quotes the script's errors, also to other users, machines and pods",
        Node "webhook" "URL" "Post events there as JSON, while this node leads",
        Node "webhook-events" "LIST" "The kinds to post, or all [default: fault, decision, warning, alert, ended, and those of bad nodes and failed checkpoints]",
        Node "webhook-auth-file" "FILE" "A file with USER:PASSWORD, or with a bearer token",
        Node "webhook-ca" "FILE" "The certificates to trust for it, as PEM [default: the system's]",
        Node "no-drills" "" "Refuse every drill and benchmark on this node",
    }
    "Kubernetes" {
        Node "kubernetes" "" "Post Events on this pod, and drain when it is to be deleted",
        Node "service-account" "DIR" "Its token and ca.crt [default: /var/run/secrets/kubernetes.io/serviceaccount]",
        Node "kubernetes-secret" "NAME" "Take the job's secret from this Secret, which the first agent fills in",
        Run "pod-retries" "USED/ALLOWED" "How often this node was and may be started again. Exit with 2 also if the job fails with no retry left, and with 1 if only this node is refused",
        Node "termination-log" "FILE" "Write there how the job ended [default: /dev/termination-log with --kubernetes]",
    }
    "Reboot" {
        Both "during-reboot" "ACTION" "auto trains on while a node reboots, and repair waits for it [default: auto]",
        Node "reboot-command" "COMMAND" "The shell command that reboots this node",
        Node "reboot-redfish" "URL" "Or this node's Redfish system, as in https://BMC/redfish/v1/Systems/1",
        Node "reboot-webhook" "URL" "Or a URL to which the request is posted as JSON",
        Node "reboot-kubernetes" "" "Or label this pod's Kubernetes node reknit/needs-reboot, and evict the pod",
        Node "reboot-auth-file" "FILE" "For either URL: a file with USER:PASSWORD, or with a bearer token",
        Node "reboot-ca" "FILE" "For either URL: the certificates to trust, as PEM [default: the system's]",
        Node "reboot-timeout" "TIME" "How long a node may take to return [default: 15m]",
        Node "boot-id-file" "FILE" "What changes with each boot [default: /proc/sys/kernel/random/boot_id]",
    }
    "What runs" {
        File "script" "FILE" "What runs if the command names no SCRIPT; `reknit agent` then starts a runner for it",
        Torchrun "module" "" "Run SCRIPT as a module, as `python -m` does",
        Torchrun "no-python" "" "Run SCRIPT as a program of its own",
        Torchrun "run-path" "" "Run SCRIPT as a Python file, whatever -m and --no-python say",
        Run "python" "PATH" "The interpreter [default: PYTHON_EXEC, or that of reknit's own environment]",
        Torchrun "role" "NAME" "The workers' ROLE_NAME [default: default]",
        Torchrun "virtual-local-rank" "" "Show each worker only its own GPU, as LOCAL_RANK 0",
        Torchrun "numa-binding" "MODE" "Bind workers to CPUs near their GPU: node, socket, exclusive or core-complex",
    }
    "Rendezvous" {
        Torchrun "standalone" "" "A job of its own on this node, on a free port",
        Rendezvous "master-addr" "HOST" "The node of rank 0, with the static backend [default: 127.0.0.1]",
        Rendezvous "master-port" "PORT" "Its port [default: 29500, or on one node a free one]",
        Rendezvous "local-addr" "HOST" "This node's address, and the only one it listens on [default: the one that reaches the store]",
        Rendezvous "node-rank" "N" "This node's number, with the static backend [default: 0]",
        Rendezvous "rdzv-backend" "NAME" "static, c10d, etcd, etcd-v2 or kubernetes [default: static]",
        Rendezvous "rdzv-endpoint" "HOST:PORT" "The store, where the nodes meet; for etcd, a list",
        Rendezvous "rdzv-id" "ID" "The job's name [default: none, or on one node a random one]",
        Rendezvous "rdzv-conf" "KEY=VALUE,..." "join_timeout (600), last_call_timeout (30), is_host; for etcd, protocol and etcd_prefix",
        Node "node-name" "NAME" "This node's name [default: its host's, with a suffix among several nodes]",
        Node "state-dir" "DIR" "For the store's journal and the note of a reboot [default: ~/.local/state/reknit]",
        Store "listen" "HOST:PORT" "Where the store listens; 0.0.0.0 or [::] for every address [default port: 29400]",
    }
    "Trust" {
        Node "secret-file" "FILE" "The job's secret, equal on all nodes; REKNIT_SECRET may hold it instead [default: ~/.config/reknit/secret, made on first use]",
        Node "insecure" "" "Use no secret, so that whoever can reach the job's ports can join, read or stop it",
        Node "encrypt-data" "" "Encrypt tensors also between nodes that are on one machine",
        Node "no-encrypt-data" "" "Send tensors between machines unencrypted, if the other node has this flag too",
        Node "etcd-ca" "FILE" "The certificates to trust for etcd, as PEM [default: the system's]",
        Node "etcd-cert" "FILE" "A client certificate for etcd, as PEM",
        Node "etcd-key" "FILE" "Its private key, as PEM",
        Node "etcd-auth-file" "FILE" "A file with USER:PASSWORD for etcd",
    }
    "Lifetime" {
        Torchrun "signals-to-handle" "LIST" "Signals that are passed on and stop the job [default: SIGTERM,SIGINT,SIGHUP,SIGQUIT]",
        Torchrun "shutdown-timeout" "TIME" "How long workers have to end, or to begin a save, before SIGKILL [default: 30s]",
        Run "agent" "SOCKET" "Be only the runner, for the `reknit agent` at this socket",
        Run "agent-timeout" "TIME" "How long that agent may stay away [default: 60s]",
        Agent "socket" "PATH" "The Unix socket at which runners find this agent",
        Agent "no-runner" "" "Start no runner for the config file's script; something else does",
        Agent "once" "" "Exit with 0 once the first job's runner has left",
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
        Torchrun "exit-barrier-timeout" "SECONDS" "Every node waits for the end of the job",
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

    pub(crate) fn takes_keys(&self) -> bool {
        matches!(self.name, "rdzv-conf" | "mesh")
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
        let pet = matches!(self.scope, Scope::Torchrun | Scope::Rendezvous)
            || self.name == "max-restarts";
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

pub fn job_flag() -> Arg {
    Arg::new("job")
        .long("job")
        .value_name("ID")
        .help("The job, where several of yours run on this node")
}

pub fn switch(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).action(ArgAction::SetTrue).help(help)
}

pub fn json_flag() -> Arg {
    switch("json", "Print JSON")
}
