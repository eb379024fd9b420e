//! This node's place in the network: whether it hosts the store, and the address others reach it at.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use reknit_base::error::Error;
use reknit_protocol::{Address, Backend, Rendezvous};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;

/// How much of a head start each address of a name gets over the next.
const HEAD_START: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct Site {
    /// What the other nodes are told: an address, or a name that only they can resolve rightly.
    pub host: String,
}

impl Site {
    /// The address that reaches the store, whose addresses are in the order of the rendezvous's
    /// endpoints. Fails for as long as none does.
    pub async fn find(rendezvous: &Rendezvous, store: &[Address]) -> io::Result<Self> {
        let has_several = store.len() > 1;
        let attempt = |(at, address): (usize, Address)| async move {
            let ip = connect(&address, false).await?.local_addr()?.ip().to_canonical();
            // A member of etcd on another host tells more than the one on this.
            tokio::time::sleep(HEAD_START * u32::from(ip.is_loopback() && has_several)).await;
            Ok((at, ip))
        };
        let (at, ip) =
            first_success(&mut store.iter().cloned().enumerate().map(attempt).collect()).await?;
        let endpoint = &rendezvous.endpoints[at].host;
        let host = match local_addr(rendezvous).ok().flatten() {
            Some(given) => given.to_string(),
            None if endpoint.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified()) => host_name(),
            // This is the store's host, and here its name stands for loopback.
            None if ip.is_loopback() && !is_loopback(endpoint) => endpoint.clone(),
            None => ip.to_string(),
        };
        Ok(Self { host })
    }

    pub fn is_loopback(&self) -> bool {
        is_loopback(&self.host)
    }

    pub fn listen(&self, port: u16) -> io::Result<TcpListener> {
        match self.host.parse::<IpAddr>() {
            Ok(ip) if UdpSocket::bind((ip, 0)).is_ok() => TcpListener::bind((ip, port)),
            _ => listen_everywhere(port),
        }
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A name that stands only for loopback here is of no use to the others, and counts as not given.
fn local_addr(rendezvous: &Rendezvous) -> Result<Option<IpAddr>, Error> {
    let Some(given) = rendezvous.local_addr.as_deref() else { return Ok(None) };
    let problem =
        || format!("--local-addr: `{given}` is no address of this node; see `ip addr` for those");
    let ip = own_addresses(given).first().copied().ok_or_else(|| Error::WrongCall(problem()))?;
    Ok(Some(ip).filter(|ip| !ip.is_unspecified() && (!ip.is_loopback() || is_loopback(given))))
}

pub enum Hosting {
    Elsewhere,
    Here(TcpListener),
    /// Another agent on this host was first, or `reknit store` runs here, or some other program.
    Taken,
}

/// Whether the embedded store is this node's to start, and where this node finds the store.
pub fn host_store(rendezvous: &Rendezvous) -> Result<(Hosting, Vec<Address>), Error> {
    let local = local_addr(rendezvous)?;
    let Address { host, port } = &rendezvous.endpoints[0];
    let is_embedded = matches!(rendezvous.backend, Backend::Static | Backend::Dynamic);
    let own = is_embedded.then(|| own_addresses(host).first().copied()).flatten();
    let is_host = match rendezvous.backend {
        Backend::Etcd | Backend::Kubernetes => false,
        Backend::Static => rendezvous.is_host.unwrap_or(rendezvous.node_rank == Some(0)),
        Backend::Dynamic => {
            rendezvous.is_host.unwrap_or(own.is_some() || host.eq_ignore_ascii_case(&host_name()))
        }
    };
    if !is_host {
        return Ok((Hosting::Elsewhere, rendezvous.endpoints.clone()));
    }
    // The others dial the endpoint, so a `--local-addr` that is another address does not move it.
    let own = own.filter(|ip| !ip.is_unspecified());
    let only = own.filter(|ip| is_loopback(host) || local.is_some() && !ip.is_loopback()).or(local);
    let listener =
        only.map_or_else(|| listen_everywhere(*port), |ip| TcpListener::bind((ip, *port)));
    let reach = only.or(own).unwrap_or(Ipv4Addr::LOCALHOST.into());
    let addresses = vec![Address { host: reach.to_string(), port: *port }];
    match listener {
        Ok(listener) => Ok((Hosting::Here(listener), addresses)),
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok((Hosting::Taken, addresses)),
        Err(error) => Err(Error::WrongCall(format!(
            "cannot start the store at port {port}: {error}; choose another port"
        ))),
    }
}

/// The name of the interface that has this node's address, or else that leads to `peer`.
pub fn interface(own: &str, peer: &str) -> Option<String> {
    let route = |to: SocketAddr| {
        let any: IpAddr =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // Connecting a datagram socket only looks the route up, and sends nothing.
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(to).and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
    };
    let with_address = |ip: IpAddr| {
        nix::ifaddrs::getifaddrs().ok()?.find_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
            let theirs = v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()))?;
            (theirs == ip || theirs.is_loopback() && ip.is_loopback())
                .then_some(interface.interface_name)
        })
    };
    let by_route = || with_address(route(SocketAddr::new(peer.parse().ok()?, 1))?);
    own.parse().ok().and_then(with_address).or_else(by_route)
}

/// Tries all addresses of the host, since one family or one network may not work.
pub async fn connect(address: &Address, in_bursts: bool) -> io::Result<TcpStream> {
    let resolved = tokio::net::lookup_host((address.host.as_str(), address.port)).await?;
    let attempt = |(at, address): (usize, SocketAddr)| async move {
        if at > 0 {
            tokio::time::sleep(HEAD_START * at as u32).await;
        }
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if in_bursts {
            super::allow_bursts(&socket);
        }
        let stream = socket.connect(address).await?;
        // With nobody listening on a local port, the kernel may connect a socket to itself.
        if stream.local_addr()? == address {
            Err(io::ErrorKind::ConnectionRefused.into())
        } else {
            Ok(stream)
        }
    };
    first_success(&mut resolved.take(16).enumerate().map(attempt).collect()).await
}

async fn first_success<T: 'static>(attempts: &mut JoinSet<io::Result<T>>) -> io::Result<T> {
    let mut problem = io::Error::other("the name has no address");
    while let Some(attempt) = attempts.join_next().await {
        match attempt? {
            Ok(stream) => return Ok(stream),
            Err(error) if problem.kind() != io::ErrorKind::ConnectionRefused => problem = error,
            Err(_) => {}
        }
    }
    Err(problem)
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// Those addresses of `host` that belong to this node, with loopback last. A link-local one means
/// nothing without its interface, and is left out.
fn own_addresses(host: &str) -> Vec<IpAddr> {
    let resolved = (host, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip());
    let mut own: Vec<IpAddr> = resolved.filter(|&ip| UdpSocket::bind((ip, 0)).is_ok()).collect();
    own.sort_by_key(IpAddr::is_loopback);
    own
}

fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
        }
        listener => listener,
    }
}
