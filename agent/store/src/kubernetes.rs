//! The Kubernetes API as a store, with a ConfigMap for each key.
//!
//! The revision is a count in an annotation. The `resourceVersion` only guards each write, since it
//! also changes when Helm sets a label, and a leader would take that for the answer to its write.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use reknit_network::kubernetes::{Api, Failure, Watch, object};
use reknit_protocol::Revision;
use reqwest::header::ACCEPT;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Entry, Error, PATIENCE, Store, WATCH_FOR};

const REVISION: &str = "reknit/revision";
/// Spares the server the value, which every node would otherwise get twice for each change.
const ONLY_METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
/// A watch outlasts many calls, so that an idle node makes a few requests a minute.
const STREAM: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct KubernetesStore {
    api: Api,
    streams: RefCell<HashMap<String, Stream>>,
    /// After a failure, every request waits until then.
    not_before: Cell<Instant>,
    pause: Cell<Duration>,
}

struct Stream {
    watch: Watch,
    revision: Option<Revision>,
}

impl KubernetesStore {
    pub fn new(api: Api) -> Self {
        let (not_before, pause) = (Cell::new(Instant::now()), Cell::new(FIRST_PAUSE));
        Self { api, streams: RefCell::default(), not_before, pause }
    }

    fn path(&self, key: &str) -> String {
        self.api.in_namespace(&format!("configmaps/{}", name(key)))
    }

    /// Gives None for an answer with the status `foreseen`.
    async fn ask<T>(
        &self,
        request: impl Future<Output = Result<T, Failure>>,
        foreseen: &[StatusCode],
    ) -> Result<Option<T>, Error> {
        sleep_until(self.not_before.get()).await;
        let answer = timeout(PATIENCE * 2, request).await;
        let answer = match answer.unwrap_or_else(|_| Err("it does not answer".to_owned().into())) {
            Ok(answer) => Some(answer),
            Err(failure) if failure.status.is_some_and(|it| foreseen.contains(&it)) => None,
            Err(failure) => return Err(self.back_off(&failure)),
        };
        self.pause.set(FIRST_PAUSE);
        Ok(answer)
    }

    fn back_off(&self, failure: &Failure) -> Error {
        let own = self.pause.replace(LONGEST_PAUSE.min(self.pause.get() * 2));
        let pause = failure.retry_after.map_or(own, |asked| asked.min(LONGEST_RETRY_AFTER));
        self.not_before.set(Instant::now() + spread(pause));
        match failure.status.map(|status| status.as_u16()) {
            Some(403) => Error::Refused(format!(
                "{failure}; let its service account get, watch and patch the job's two ConfigMaps, and create them if they are not there"
            )),
            Some(400 | 405 | 413 | 422) => Error::Refused(failure.to_string()),
            _ => Error::Away(failure.to_string()),
        }
    }

    async fn read(&self, key: &str, accept: &str) -> Result<Option<Value>, Error> {
        let request = async {
            object(self.api.request(Method::GET, &self.path(key))?.header(ACCEPT, accept)).await
        };
        self.ask(request, &[StatusCode::NOT_FOUND]).await
    }

    async fn revision(&self, key: &str) -> Result<Option<Revision>, Error> {
        Ok(self.read(key, ONLY_METADATA).await?.as_ref().and_then(revision_of))
    }

    async fn open(&self, key: &str) -> Result<Stream, Error> {
        let request = async {
            let request = self.api.watch("configmaps", &name(key), spread(STREAM))?;
            Watch::open(request.header(ACCEPT, ONLY_METADATA)).await
        };
        let watch = self.ask(request, &[]).await?.expect("no failure is foreseen");
        // A watch says nothing of an object that is not there.
        Ok(Stream { watch, revision: self.revision(key).await? })
    }

    fn write(
        &self,
        key: &str,
        found: Option<&Value>,
        revision: Revision,
        value: &[u8],
    ) -> Result<RequestBuilder, String> {
        let mut map = json!({
            "metadata": { "name": name(key), "annotations": { REVISION: revision.0.to_string() } },
            "binaryData": { "value": BASE64.encode(value) },
        });
        let request = match found {
            Some(found) => {
                map["metadata"]["resourceVersion"] = found["metadata"]["resourceVersion"].clone();
                self.api.patch(&self.path(key), &map)?
            }
            None => {
                self.api.request(Method::POST, &self.api.in_namespace("configmaps"))?.json(&map)
            }
        };
        Ok(request.header(ACCEPT, ONLY_METADATA))
    }
}

impl Store for KubernetesStore {
    /// All that a ConfigMap holds.
    const MAX_VALUE: usize = 1 << 20;

    async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        let map = self.read(key, "application/json").await?.unwrap_or_default();
        let Some(revision) = revision_of(&map) else { return Ok(None) };
        let value = BASE64.decode(map["binaryData"]["value"].as_str().unwrap_or_default());
        let damaged = |_| Error::Refused(format!("the ConfigMap {} is damaged", name(key)));
        Ok(Some(Entry { value: value.map_err(damaged)?, revision }))
    }

    async fn watch(&self, key: &str, known: Option<Revision>) -> Result<Option<Revision>, Error> {
        let kept = self.streams.borrow_mut().remove(key);
        let mut stream = match kept {
            Some(stream) => stream,
            None => self.open(key).await?,
        };
        let deadline = Instant::now() + WATCH_FOR;
        while stream.revision <= known {
            // Either the stream lags behind the caller's own read, or the key has been deleted.
            if stream.revision < known {
                stream.revision = self.revision(key).await?;
                if stream.revision != known {
                    break;
                }
            }
            match tokio::time::timeout_at(deadline, stream.watch.next()).await {
                Ok(Ok(Some(change))) => {
                    let is_there = change["type"] != "DELETED";
                    stream.revision = revision_of(&change["object"]).filter(|_| is_there);
                }
                // Where watches end at once, this is a poll, and not a spin.
                Ok(Ok(None)) => {
                    tokio::time::sleep(spread(FIRST_PAUSE * 5)).await;
                    return Ok(known);
                }
                Ok(Err(failure)) => return Err(self.back_off(&failure)),
                Err(_) => break,
            }
        }
        let revision = stream.revision;
        self.streams.borrow_mut().insert(key.to_owned(), stream);
        Ok(revision)
    }

    async fn compare_and_swap(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: &[u8],
    ) -> Result<Revision, Error> {
        Self::check_size(value)?;
        let next = Revision(expected.map_or(1, |revision| revision.0 + 1));
        // A conflict may be with one who has changed only a label, so the next read judges it.
        loop {
            let found = self.read(key, ONLY_METADATA).await?;
            if found.as_ref().and_then(revision_of) != expected {
                return Err(Error::Conflict);
            }
            let request = async { object(self.write(key, found.as_ref(), next, value)?).await };
            if self.ask(request, &[StatusCode::CONFLICT]).await?.is_some() {
                return Ok(next);
            }
        }
    }
}

fn name(key: &str) -> String {
    key.replace('/', "-")
}

/// None for a ConfigMap that nobody has written to, as the chart makes them.
fn revision_of(map: &Value) -> Option<Revision> {
    map["metadata"]["annotations"][REVISION].as_str()?.parse().ok().map(Revision)
}

/// From once to twice as long, so that the nodes of a job do not all come back together.
fn spread(time: Duration) -> Duration {
    time.mul_f32(1.0 + f32::from(uuid::Uuid::new_v4().as_bytes()[0]) / 256.0)
}
