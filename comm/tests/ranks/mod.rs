//! Threads that stand for ranks.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use reknit_comm::{Communicator, Span, Topology, create_memory};

pub const LONG: Duration = Duration::from_secs(60);

pub fn span<T>(values: &mut [T]) -> Span {
    // SAFETY: each test keeps its vectors until its collectives are done.
    unsafe { Span::new(values.as_mut_ptr().cast(), size_of_val(values)) }
}

/// A letter for each rank, which names its node.
pub fn group(nodes: &str, timeout: Duration) -> Vec<Communicator> {
    group_with_ends(nodes, timeout).0
}

/// By the ranks that they go from and to. An end is None once it has been taken.
pub type Ends = Arc<Mutex<BTreeMap<(usize, usize), Option<UnixStream>>>>;

pub fn group_with_ends(nodes: &str, timeout: Duration) -> (Vec<Communicator>, Ends) {
    let (nodes, mut memories, ends) = (nodes.as_bytes(), BTreeMap::new(), Ends::default());
    let open = |rank: usize| {
        let (topology, ends) = (Topology::new(rank, nodes), Arc::clone(&ends));
        let size = topology.neighbours().len();
        let memory = memories.entry(nodes[rank]).or_insert_with(|| create_memory(size).unwrap());
        let dial = move |peer: usize| {
            let mut ends = ends.lock().unwrap();
            let socket = ends.insert((rank, peer), None).flatten().unwrap_or_else(|| {
                let (mine, theirs) = UnixStream::pair().unwrap();
                ends.insert((peer, rank), Some(theirs));
                mine
            });
            Ok(socket.into())
        };
        let sockets = topology.peers().map(&dial).collect::<Result<_, _>>().unwrap();
        Communicator::open(&*memory, topology, sockets, Box::new(dial), timeout).unwrap()
    };
    ((0..nodes.len()).map(open).collect(), ends)
}

pub fn on_each_rank<T: Send>(
    nodes: &str,
    work: impl Fn(usize, &Communicator) -> T + Sync,
) -> Vec<T> {
    on_each_of(&group(nodes, LONG), work)
}

pub fn on_each_of<T: Send>(
    group: &[Communicator],
    work: impl Fn(usize, &Communicator) -> T + Sync,
) -> Vec<T> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            group.iter().enumerate().map(|(rank, c)| scope.spawn(move || work(rank, c))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
