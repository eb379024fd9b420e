//! `reknit store`: serve the embedded store until signalled.

use clap::ArgMatches;
use reknit_base::console::{Console, write_now};
use reknit_base::error::{Doing, Error};
use reknit_config::{JobSecret, StoreConfig};
use reknit_network::peers::Trust;
use reknit_store::server::Server;
use tokio::signal::unix::{SignalKind, signal};

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let StoreConfig { listen, state_dir, secret } = StoreConfig::load(flags, &super::variable)?;
    super::block_on(async {
        let mut terminate = signal(SignalKind::terminate()).doing("handle signals")?;
        let mut interrupt = signal(SignalKind::interrupt()).doing("handle signals")?;
        let listener = std::net::TcpListener::bind((listen.host.as_str(), listen.port)).map_err(|error| {
            Error::WrongCall(format!("cannot listen at {listen}: {error}; give an address of this host and a free port"))
        })?;
        let address = listener.local_addr().doing("listen")?;
        reknit_base::runtime::raise_file_limit();
        let console = Console::start().doing("start a thread")?;
        let server = Server::start(
            listener,
            &listen.host,
            state_dir.as_deref(),
            Trust::new(&secret, move |line| console.warn(line))?,
        )?;
        if secret == JobSecret::Insecure {
            write_now(
                "reknit: the store has no secret, so whoever can reach it can change its jobs (--insecure)",
            );
        }
        write_now(&format!(
            "reknit: the store listens at {address}, with its journal in {}",
            server.journal.display()
        ));
        tokio::select! {
            _ = terminate.recv() => Ok(0),
            _ = interrupt.recv() => Ok(0),
        }
    })
}
