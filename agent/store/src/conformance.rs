//! What every store must do, tried on each. etcd's turn needs an `etcd` on the PATH, and comes with
//! `make test-full`.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use reknit_config::{Etcd, Secret};
use reknit_network::peers::Trust;
use reknit_protocol::Address;
use serde_json::json;
use tokio::task::LocalSet;

use super::server::Server;
use super::*;

/// `a` and `b` are two clients of one store.
async fn conforms(a: &impl Store, b: &impl Store) {
    assert_eq!(a.get("job/plan").await, Ok(None));
    assert_eq!(a.compare_and_swap("job/plan", Some(Revision(1)), b"x").await, Err(Error::Conflict));
    let first = a.compare_and_swap("job/plan", None, b"").await.unwrap();
    assert_eq!(b.get("job/plan").await, Ok(Some(Entry { value: Vec::new(), revision: first })));

    // Of two writers on one parent, exactly one wins.
    let mut parent = first;
    for _ in 0..20 {
        let write = (
            a.compare_and_swap("job/plan", Some(parent), b"a"),
            b.compare_and_swap("job/plan", Some(parent), b"b"),
        );
        let (revision, value) = match tokio::join!(write.0, write.1) {
            (Ok(revision), Err(Error::Conflict)) => (revision, b"a".to_vec()),
            (Err(Error::Conflict), Ok(revision)) => (revision, b"b".to_vec()),
            other => panic!("{other:?}"),
        };
        assert!(revision > parent);
        assert_eq!(a.get("job/plan").await, Ok(Some(Entry { value, revision })));
        parent = revision;
    }
    assert_eq!(b.compare_and_swap("job/plan", None, b"late").await, Err(Error::Conflict));

    // A watch sees a change that came before it or during it, and none of another key.
    assert_eq!(b.watch("job/plan", Some(first)).await, Ok(Some(parent)));
    let writes = async {
        a.compare_and_swap("job/plan2", None, b"other").await.unwrap();
        a.compare_and_swap("job/plan", Some(parent), b"next").await.unwrap()
    };
    let (seen, written) = tokio::join!(biased; b.watch("job/plan", Some(parent)), writes);
    assert_eq!(seen, Ok(Some(written)));
    assert_eq!(b.watch("job/plan", Some(written)).await, Ok(Some(written)));

    let largest: Vec<u8> = (0..MAX_VALUE).map(|at| at as u8).collect();
    a.compare_and_swap("job/large \u{e9}", None, &largest).await.unwrap();
    assert!(b.get("job/large \u{e9}").await.unwrap().unwrap().value == largest);
    let too_large = a.compare_and_swap("job/larger", None, &[&largest[..], &[0]].concat()).await;
    assert!(matches!(too_large, Err(Error::Refused(_))));
}

fn free_port() -> (TcpListener, Address) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = Address { host: "127.0.0.1".into(), port: listener.local_addr().unwrap().port() };
    (listener, address)
}

#[tokio::test]
async fn the_store_in_memory_conforms() {
    let store = MemoryStore::default();
    conforms(&store, &store).await;
}

#[tokio::test]
async fn the_embedded_store_conforms() {
    let (dir, (listener, address)) = (tempfile::tempdir().unwrap(), free_port());
    let trust = Trust::new(&reknit_config::JobSecret::Given(Secret("a secret".into()), None), drop)
        .unwrap();
    let _server = Server::start(listener, "host", Some(dir.path()), trust.clone()).unwrap();
    let client = || EmbeddedStore::new(address.clone(), trust.clone());
    LocalSet::new().run_until(conforms(&client(), &client())).await;
}

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn etcd_conforms_with_a_dead_endpoint_and_after_compaction() {
    let dir = tempfile::tempdir().unwrap();
    let [dead, address, peer] = [(); 3].map(|()| free_port()).map(|(_, address)| address);
    let (url, peer) = (format!("http://{address}"), format!("http://{peer}"));
    let etcd = Command::new("etcd")
        .args(["--listen-client-urls", &url, "--advertise-client-urls", &url])
        .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
        .args(["--initial-cluster", &format!("default={peer}")])
        .current_dir(&dir)
        .stderr(Stdio::null())
        .spawn();
    let mut etcd = Killed(etcd.expect("etcd must be on the PATH"));
    let client =
        || EtcdStore::new(&[dead.clone(), address.clone()], false, &Etcd::default()).unwrap();
    let store = client();
    while store.get("job/plan").await.is_err() {
        assert_eq!(etcd.0.try_wait().unwrap(), None);
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    conforms(&store, &client()).await;

    let known = store.get("job/plan").await.unwrap().unwrap().revision;
    let newest = store.compare_and_swap("job/newest", None, b"").await.unwrap();
    let compaction = reknit_network::http::client(false, None, None)
        .unwrap()
        .post(format!("{url}/v3/kv/compaction"));
    let answer = compaction.json(&json!({ "revision": newest.0, "physical": true })).send().await;
    assert!(answer.unwrap().status().is_success());
    let (seen, written) = tokio::join!(
        store.watch("job/plan", Some(known)),
        store.compare_and_swap("job/plan", Some(known), b"z")
    );
    assert_eq!(seen, written.map(Some));
}
