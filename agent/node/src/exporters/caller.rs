//! Finds out whose process is at the other end of a TCP connection on loopback.

use std::net::{IpAddr, SocketAddr};

use reknit_network::link;

/// Whether the socket at `client` that is connected to `server` is this user's or root's.
pub(super) fn is_own_user(client: SocketAddr, server: SocketAddr) -> bool {
    let as_v6 = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => SocketAddr::new(ip.to_ipv6_mapped().into(), address.port()),
        IpAddr::V6(_) => address,
    };
    owner("tcp", client, server)
        .or_else(|| owner("tcp6", as_v6(client), as_v6(server)))
        .is_some_and(link::is_own_or_root)
}

fn owner(table: &str, from: SocketAddr, to: SocketAddr) -> Option<u32> {
    let ends = format!(" {} {} ", as_listed(from), as_listed(to));
    let sockets = std::fs::read_to_string(format!("/proc/net/{table}")).ok()?;
    let fields: Vec<_> =
        sockets.lines().find(|it| it.contains(&ends))?.split_whitespace().collect();
    // A socket that no process holds any more is listed as root's, with inode 0.
    fields.get(7).filter(|_| fields.get(9) != Some(&"0"))?.parse().ok()
}

fn as_listed(address: SocketAddr) -> String {
    let bytes = match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let words = bytes.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
    format!("{}:{:04X}", words.collect::<String>(), address.port())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_client_is_known_for_as_long_as_it_holds_its_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let stream = TcpStream::connect(server).unwrap();
        let (_accepted, client) = listener.accept().unwrap();
        assert!(is_own_user(client, server));
        drop(stream);
        assert!(!is_own_user(client, server));
    }
}
