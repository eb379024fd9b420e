//! A call of `reknit run`, checked against this machine: the interpreter, the program, the size.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use reknit_base::error::Error;
use reknit_config::{ProgramKind, RunConfig, WorkerCount};
use reknit_protocol::{Introduction, NodeId};

pub struct Job {
    pub config: RunConfig,
    name: String,
    /// The first that an agent gave. The names in it last as long as the runner does.
    pub introduction: OnceCell<Introduction>,
    pub seats: u32,
    /// None for a program that is not Python's.
    pub python: Option<PathBuf>,
    /// A name that no other run has, for its socket and its scratch folder.
    pub token: String,
}

impl Job {
    pub fn resolve(mut config: RunConfig) -> Result<Self, Error> {
        let program = Path::new(&config.program.name);
        let python = match config.program.kind {
            ProgramKind::Executable if find_program(program).is_none() => {
                let program = program.display();
                return Err(Error::WrongCall(format!(
                    "there is no program `{program}` to run; check its path and its x bit"
                )));
            }
            ProgramKind::Executable => None,
            ProgramKind::Script
                if !program.exists()
                    || program.is_dir() && !program.join("__main__.py").exists() =>
            {
                let folder = std::env::current_dir().unwrap_or_default();
                return Err(Error::WrongCall(format!(
                    "there is no script `{}` (looking from {}); check the path, or use -m for a module",
                    program.display(),
                    folder.display()
                )));
            }
            ProgramKind::Script | ProgramKind::Module => Some(python(&config)?),
        };
        // Under nohup the terminal may close, and the job is to go on.
        config.signals.retain(|&signal| signal.0 != nix::libc::SIGHUP || !is_ignored(signal.0));
        let (id, seats) = (uuid::Uuid::new_v4(), seats(&config)?);
        // Nodes may differ in size, so among them only the leader can judge this.
        if let (Some(mesh), None, None) = (config.overrides.mesh, &config.rendezvous, &config.agent)
        {
            mesh.fit(seats).map_err(|misfit| Error::WrongCall(format!("--mesh: {misfit}")))?;
        }
        Ok(Self {
            name: config.job.clone().unwrap_or_else(|| id.to_string()),
            introduction: OnceCell::new(),
            seats,
            python,
            token: uuid::Uuid::new_v4().simple().to_string()[..12].to_owned(),
            config,
        })
    }

    pub fn name(&self) -> &str {
        self.among_nodes().map_or(&self.name, |(name, _)| name)
    }

    pub fn node(&self) -> NodeId {
        let named = self.introduction.get().map(|introduction| introduction.node.clone());
        named.unwrap_or_else(|| NodeId::new(&reknit_network::peers::host_name()))
    }

    /// How other nodes reach this one, once it is known that there are any.
    pub fn host(&self) -> Option<&str> {
        self.among_nodes().map(|(_, host)| host.as_str())
    }

    /// Whether it is certain from the start that the job has no other node.
    pub fn is_alone(&self) -> bool {
        self.config.rendezvous.is_none() && self.config.agent.is_none()
    }

    fn among_nodes(&self) -> Option<&(String, String)> {
        self.introduction.get()?.among_nodes.as_ref()
    }

    /// Whether systemd has started `reknit run`, or that is the first process of a pod's container.
    pub fn is_supervised(&self) -> bool {
        let keeper = std::os::unix::process::parent_id();
        let has = |name| std::env::var(name).ok();
        has("SYSTEMD_EXEC_PID") == Some(keeper.to_string())
            || keeper == 1 && has("KUBERNETES_SERVICE_HOST").is_some()
    }

    /// The folder for files that must not outlive the job.
    pub fn scratch(&self) -> PathBuf {
        let folder = std::env::temp_dir().join(format!("reknit-{}", self.token));
        std::path::absolute(&folder).unwrap_or(folder)
    }
}

fn is_ignored(signal: i32) -> bool {
    super::tree::status_field("self", "SigIgn")
        .and_then(|mask| u64::from_str_radix(&mask, 16).ok())
        .is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

fn find_program(name: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| {
        path.metadata().is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0)
    };
    if name.components().count() > 1 {
        return Some(name.to_owned()).filter(runs);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(name)).find(runs)
}

/// The interpreter that was asked for, or else that of the environment reknit is installed in,
/// which need not be active.
fn python(config: &RunConfig) -> Result<PathBuf, Error> {
    if let Some(python) = &config.python {
        let missing = || {
            format!(
                "there is no interpreter `{}`; check --python and PYTHON_EXEC",
                python.display()
            )
        };
        return find_program(python).ok_or_else(|| Error::WrongCall(missing()));
    }
    own_python()
        .ok_or_else(|| Error::WrongCall("there is no python3 on the PATH; give --python".into()))
}

pub fn own_python() -> Option<PathBuf> {
    let binary = std::env::current_exe().unwrap_or_default();
    let prefix = binary.parent().and_then(Path::parent).unwrap_or(Path::new("/"));
    let is_environment = ["pyvenv.cfg", "conda-meta"].iter().any(|mark| prefix.join(mark).exists());
    let own = is_environment.then(|| prefix.join("bin/python"));
    let mut candidates = own.into_iter().chain(["python3", "python"].map(PathBuf::from));
    candidates.find_map(|python| find_program(&python))
}

fn seats(config: &RunConfig) -> Result<u32, Error> {
    // This heeds the affinity mask and the control group's quota.
    let cpus = || std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
    let (module, name) = match config.workers {
        WorkerCount::Exactly(count) => return Ok(count),
        WorkerCount::Cpu => return Ok(cpus()),
        WorkerCount::Auto if !has_device_files() => return Ok(cpus()),
        WorkerCount::Auto => ("accelerator", "auto"),
        WorkerCount::Gpu => ("cuda", "gpu"),
        WorkerCount::Xpu => ("xpu", "xpu"),
    };
    let code = format!("import torch; print(torch.{module}.device_count())");
    let asked = super::process::tie(&mut Command::new(python(config)?))
        .args(["-c", &code])
        .stdin(Stdio::null())
        .output();
    let printed = asked
        .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
        .unwrap_or_default();
    match printed.lines().last().and_then(|line| line.trim().parse().ok()) {
        Some(count @ 1..) => Ok(count),
        _ if config.workers == WorkerCount::Auto => Ok(cpus()),
        _ => Err(Error::WrongCall(format!(
            "--nproc-per-node {name}: PyTorch finds no such device; give a number, or cpu"
        ))),
    }
}

/// Whether it is worth the seconds that asking PyTorch for its accelerators takes.
fn has_device_files() -> bool {
    let known = ["nvidiactl", "kfd", "dri", "dxg", "accel", "davinci_manager"].map(OsStr::new);
    std::fs::read_dir("/dev")
        .into_iter()
        .flatten()
        .flatten()
        .any(|entry| known.contains(&&*entry.file_name()))
}
