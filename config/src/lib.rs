//! Flags, environment and YAML into one checked value.
//!
//! Precedence: flag, `REKNIT_*`, `PET_*`, file, default. Nothing past this crate reads a setting
//! from anywhere else.

mod agent;
mod bench;
mod check;
mod drill;
mod explain;
mod exporters;
mod file;
mod hosts;
mod layers;
mod node;
mod plan;
mod probes;
mod records;
mod rehearse;
mod rendezvous;
mod rules;
mod run;
mod scenario;
mod schema;
mod secrets;
mod settings;
mod store;
mod text;
mod tree;
mod values;

pub use agent::{AgentConfig, OwnJob, agent_command};
pub use bench::{BenchConfig, Series, Test, bench_command};
pub use check::{CheckConfig, check_command, check_file, config_command};
pub use drill::{DrillConfig, drill_command};
pub use explain::{DescribedFault, ExplainConfig, Subject, explain_command};
pub use exporters::{EventFile, Exporters, Http, NOTABLE, Pod, Webhook};
pub use hosts::{Host, parse_hosts};
pub use layers::{Environment, Error};
pub use node::{Etcd, NodeConfig, RebootAction};
pub use plan::{PlanConfig, plan_command};
pub use probes::{HealthConfig, KernelLog, Probe, ProbeTarget};
pub use rehearse::{REHEARSED_STEPS, rehearse_command};
pub use rendezvous::NO_ID;
pub use run::{Logs, Program, ProgramKind, Retries, RunConfig, run_command};
pub use scenario::{Blow, Expectations, FaultKind, Scenario, Size, Target};
pub use schema::schema;
pub use secrets::{Credentials, JobSecret, SECRET_VARIABLE, Secret, TlsFiles, TlsTexts};
pub use settings::{job_flag, json_flag, switch};
pub use store::{StoreConfig, store_command};
pub use values::{PerRank, Streams, WorkerCount, count, interval};
