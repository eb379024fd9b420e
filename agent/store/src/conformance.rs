//! What every store must do, tried on each. The turns of etcd and Kubernetes need `etcd` and
//! `kube-apiserver` on the PATH, and come with `make test-full`.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use reknit_config::{Etcd, Pod, Secret};
use reknit_network::kubernetes::{Api, object};
use reknit_network::peers::Trust;
use reknit_protocol::Address;
use reqwest::Method;
use serde_json::json;
use tokio::task::LocalSet;

use super::server::Server;
use super::*;

const ODD_KEY: &str = "job/large \u{e9}";

/// `a` and `b` are two clients of one store.
async fn conforms<S: Store>(a: &S, b: &S, odd_key: &str) {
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

    let largest: Vec<u8> = (0..S::MAX_VALUE).map(|at| at as u8).collect();
    a.compare_and_swap(odd_key, None, &largest).await.unwrap();
    assert!(b.get(odd_key).await.unwrap().unwrap().value == largest);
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
    conforms(&store, &store, ODD_KEY).await;
}

#[tokio::test]
async fn the_embedded_store_conforms() {
    let (dir, (listener, address)) = (tempfile::tempdir().unwrap(), free_port());
    let trust = Trust::new(&reknit_config::JobSecret::Given(Secret("a secret".into()), None), drop)
        .unwrap();
    let _server = Server::start(listener, "host", Some(dir.path()), trust.clone()).unwrap();
    let client = || EmbeddedStore::new(address.clone(), trust.clone());
    LocalSet::new().run_until(conforms(&client(), &client(), ODD_KEY)).await;
}

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Bound for good but not listening, so that the kernel gives it only to a server that asks for it.
fn reserved_port() -> Address {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = Box::leak(Box::new(socket)).local_addr().unwrap().port();
    Address { host: "127.0.0.1".into(), port }
}

/// Gives its address.
fn start_etcd(dir: &Path) -> (Killed, Address) {
    let [address, peer] = [reserved_port(), reserved_port()];
    let (url, peer) = (format!("http://{address}"), format!("http://{peer}"));
    let etcd = Command::new("etcd")
        .args(["--listen-client-urls", &url, "--advertise-client-urls", &url])
        .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
        .args(["--initial-cluster", &format!("default={peer}")])
        .current_dir(dir)
        .stderr(Stdio::null())
        .spawn();
    (Killed(etcd.expect("etcd must be on the PATH")), address)
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn etcd_conforms_with_a_dead_endpoint_and_after_compaction() {
    let dir = tempfile::tempdir().unwrap();
    let (mut etcd, address) = start_etcd(dir.path());
    let (url, dead) = (format!("http://{address}"), reserved_port());
    let client =
        || EtcdStore::new(&[dead.clone(), address.clone()], false, &Etcd::default()).unwrap();
    let store = client();
    while store.get("job/plan").await.is_err() {
        assert_eq!(etcd.0.try_wait().unwrap(), None);
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    conforms(&store, &client(), ODD_KEY).await;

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

/// Gives a client with all rights, once the server takes a ConfigMap.
async fn start_api_server(dir: &Path, etcd: &Address) -> (Killed, Api) {
    let address = reserved_port();
    let key = Command::new("openssl").args(["genrsa", "2048"]).output().unwrap().stdout;
    for (name, text) in
        [("key", &key[..]), ("token", b"t"), ("tokens", b"t,admin,1,system:masters")]
    {
        std::fs::write(dir.join(name), text).unwrap();
    }
    let flags = format!(
        "--etcd-servers=http://{etcd} --cert-dir=. --token-auth-file=tokens --watch-cache=false \
         --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={} \
         --endpoint-reconciler-type=none --service-cluster-ip-range=127.78.0.0/24 \
         --service-account-issuer=test --service-account-key-file=key --service-account-signing-key-file=key",
        address.port
    );
    let mut command = Command::new("kube-apiserver");
    let server =
        command.args(flags.split_whitespace()).current_dir(dir).stderr(Stdio::null()).spawn();
    let mut server = Killed(server.expect("kube-apiserver must be on the PATH"));
    std::os::unix::fs::symlink("apiserver.crt", dir.join("ca.crt")).unwrap();
    let [name, namespace, uid, node] = ["pod", "default", "1", "node"].map(String::from);
    let pod =
        Pod { name, namespace, uid, node, index: None, api: address, service_account: dir.into() };
    loop {
        if let Ok(api) = Api::new(pod.clone())
            && let Ok(_) | Err(Error::Conflict) =
                KubernetesStore::new(api.clone()).compare_and_swap("up", None, b"").await
        {
            return (server, api);
        }
        assert_eq!(server.0.try_wait().unwrap(), None);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test]
#[ignore = "needs etcd and kube-apiserver"]
async fn kubernetes_conforms_also_with_objects_that_others_make_label_and_delete() {
    let dir = tempfile::tempdir().unwrap();
    let (_etcd, address) = start_etcd(dir.path());
    let (_server, api) = start_api_server(dir.path(), &address).await;
    let (maps, plan) = (api.in_namespace("configmaps"), api.in_namespace("configmaps/job-plan"));
    let empty = json!({ "metadata": { "name": "job-plan", "labels": { "made-by": "helm" } } });
    object(api.request(Method::POST, &maps).unwrap().json(&empty)).await.unwrap();
    let store = KubernetesStore::new(api.clone());
    conforms(&store, &KubernetesStore::new(api.clone()), "job/large.1").await;

    let before = store.get("job/plan").await.unwrap().unwrap();
    let label = json!({ "metadata": { "labels": { "upgraded": "yes" } } });
    object(api.patch(&plan, &label).unwrap()).await.unwrap();
    assert_eq!(store.get("job/plan").await, Ok(Some(before.clone())));
    let written = store.compare_and_swap("job/plan", Some(before.revision), b"z").await.unwrap();
    assert_eq!(store.watch("job/plan", Some(before.revision)).await, Ok(Some(written)));
    let kept = object(api.request(Method::GET, &plan).unwrap()).await.unwrap();
    assert_eq!(kept["metadata"]["labels"], json!({ "made-by": "helm", "upgraded": "yes" }));
    object(api.request(Method::DELETE, &plan).unwrap()).await.unwrap();
    assert_eq!(store.watch("job/plan", Some(written)).await, Ok(None));
}
