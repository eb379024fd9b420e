//! Where the workers of each attempt find PyTorch's own store. The node of seat 0 provides it.

use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;

use reknit_network::peers::Site;
use reknit_protocol::runner::Launch;
use reknit_protocol::{Address, Start, StoreAddress};

use super::Job;
use super::template::Template;

pub struct StoreAddresss {
    newest: Option<StoreAddress>,
    /// Held from the first attempt on, so that workers never find the port closed or taken.
    listener: Option<TcpListener>,
    /// The template here serves the newest.
    is_served_here: bool,
}

impl StoreAddresss {
    /// A port that the user has asked for is taken now, so that a wrong one is refused at once.
    pub fn new(job: &Job) -> io::Result<Self> {
        let listener = job.is_alone().then(|| bind(job)).transpose()?;
        Ok(Self { newest: None, listener, is_served_here: false })
    }

    pub fn is_served_here(&self) -> bool {
        self.is_served_here
    }

    /// A founder on any node but the first must wait to be told.
    pub fn can_start(&self, launch: &Launch) -> bool {
        launch.joiner || launch.place.block == 0 || self.of(launch.start).is_some()
    }

    pub fn learn(&mut self, store_address: StoreAddress) {
        if self.of(store_address.start).is_none() {
            (self.newest, self.is_served_here) = (Some(store_address), false);
        }
    }

    /// Each attempt gets a store without the last one's keys: the template's, or else rank 0's.
    pub fn provide(
        &mut self,
        job: &Job,
        launch: &Launch,
        template: Option<&Template>,
    ) -> io::Result<StoreAddress> {
        let start = launch.start;
        if let Some(store_address) = self.of(start) {
            return Ok(store_address.clone());
        }
        let host = job.host().unwrap_or(&job.config.master_addr).to_owned();
        if launch.joiner {
            // It meets nobody.
            return Ok(StoreAddress { start, address: Address { host, port: 0 }, hosted: true });
        }
        let listener = self.listener.take().map_or_else(|| bind(job), Ok)?;
        let address = Address { host, port: listener.local_addr()?.port() };
        self.is_served_here =
            template.is_some_and(|template| template.host_store(listener.as_fd()).is_ok());
        self.listener = Some(listener).filter(|_| self.is_served_here);
        Ok(self.newest.insert(StoreAddress { start, address, hosted: self.is_served_here }).clone())
    }

    /// Has a new template serve the port that the last one did.
    pub fn serve_again(&self, template: &Template) {
        if let Some(listener) = self.listener.as_ref().filter(|_| self.is_served_here) {
            let _ = template.host_store(listener.as_fd());
        }
    }

    fn of(&self, start: Start) -> Option<&StoreAddress> {
        self.newest.as_ref().filter(|store_address| store_address.start.is_same_attempt(start))
    }
}

fn bind(job: &Job) -> io::Result<TcpListener> {
    let (addr, port) = (job.config.master_addr.as_str(), job.config.master_port);
    let listener = match job.host() {
        Some(host) => Site { host: host.to_owned() }.listen(0)?,
        None => TcpListener::bind((addr, port)).map_err(|error| {
            let advice = "give an address of this node and a free port, or neither --master-addr nor --master-port";
            io::Error::other(format!("cannot listen on {addr}, port {port}: {error}; {advice}"))
        })?,
    };
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}
