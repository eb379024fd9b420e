//! The `reknit` command. It is a library only so that the fuzzer can link it.

mod commands;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;

use std::process::ExitCode;

use clap::{Arg, Command, value_parser};
use clap_complete::Shell;
use reknit_base::console;
use tracing::level_filters::LevelFilter;

fn command() -> Command {
    let shell =
        Arg::new("shell").value_name("SHELL").required(true).value_parser(value_parser!(Shell));
    let completions = Command::new("completions")
        .about("Print the completions for a shell")
        .arg(shell)
        .after_help("Example:\n  reknit completions bash > ~/.local/share/bash-completion/completions/reknit");
    Command::new("reknit")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Keeps a distributed PyTorch job training through failures")
        .after_help(
            "Examples:\n  \
             reknit run --nproc-per-node 4 train.py\n  \
             reknit top\n  \
             reknit drill kill --rank 2",
        )
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([
            reknit_config::run_command(),
            reknit_config::rehearse_command(),
            reknit_config::agent_command(),
            reknit_config::store_command(),
        ])
        .subcommands(commands::status::commands())
        .subcommands([
            commands::top::command(),
            commands::report::command(),
            commands::stacks::command(),
        ])
        .subcommands(commands::act::commands())
        .subcommands([
            reknit_config::drill_command(),
            reknit_config::plan_command(),
            reknit_config::explain_command(),
        ])
        .subcommands([
            reknit_config::config_command(),
            reknit_config::check_command(),
            reknit_config::bench_command(),
            completions,
        ])
}

fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "reknit", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

pub fn main() -> ExitCode {
    let matches = command().get_matches();
    if let Some(level) =
        std::env::var("REKNIT_LOG").ok().and_then(|level| level.parse::<LevelFilter>().ok())
    {
        tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).init();
    }
    let result = match matches.subcommand() {
        Some(("run", flags)) => commands::run::run(flags),
        Some(("rehearse", flags)) => commands::rehearse::run(flags),
        Some(("agent", flags)) => commands::agent::run(flags),
        Some(("store", flags)) => commands::store::run(flags),
        Some(("plan", flags)) => commands::plan::run(flags),
        Some(("explain", flags)) => commands::explain::run(flags),
        Some(("config", flags)) => commands::config::run(flags),
        Some(("check", flags)) => commands::check::run(flags),
        Some(("bench", flags)) => commands::bench::run(flags),
        Some(("stacks", flags)) => commands::stacks::run(flags),
        Some(("status", flags)) => commands::status::status(flags),
        Some(("events", flags)) => commands::status::events(flags),
        Some(("top", flags)) => commands::top::run(flags),
        Some(("report", flags)) => commands::report::run(flags),
        Some(("drill", flags)) => commands::drill::run(flags),
        Some(("completions", flags)) => {
            flags
                .get_one("shell")
                .into_iter()
                .for_each(|&shell| commands::print(&completions(shell)));
            Ok(0)
        }
        Some((act, flags)) => commands::act::run(act, flags),
        None => unreachable!("clap asks for one"),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        console::write_now(&format!("error: {error}"));
        error.exit_code()
    }))
}
