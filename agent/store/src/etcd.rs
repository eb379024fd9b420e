//! etcd, through the JSON gateway of its v3 API. Bytes travel as base64 and numbers as strings.
//!
//! A watch starts from a read each time and lasts a few seconds. So compaction, a broken stream and
//! a member that has lost its cluster all come to the same: the next read sets it right.

use std::cell::{Cell, RefCell};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use reknit_config::{Credentials, Etcd, TlsFiles, TlsTexts};
use reknit_network::http;
use reknit_protocol::{Address, Revision};
use reqwest::{Client, Response, StatusCode};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{Entry, Error, MAX_VALUE, PATIENCE, Store, WATCH_FOR};

const MAX_ANSWER: usize = 2 * MAX_VALUE;

pub struct EtcdStore {
    /// With the certificates that it was made from.
    client: RefCell<(Client, TlsTexts)>,
    files: TlsFiles,
    https: bool,
    urls: Vec<String>,
    /// The member in use. It changes when that one fails.
    member: Cell<usize>,
    /// How many requests in a row have gone unanswered.
    timeouts: Cell<usize>,
    moved: Notify,
    credentials: Option<Credentials>,
    /// With the member that gave it out.
    token: RefCell<Option<(usize, String)>>,
}

impl EtcdStore {
    pub fn new(endpoints: &[Address], https: bool, config: &Etcd) -> Result<Self, String> {
        let scheme = if https { "https" } else { "http" };
        Ok(Self {
            client: client(https, config.files.read()?)?.into(),
            files: config.files.clone(),
            https,
            urls: endpoints.iter().map(|address| format!("{scheme}://{address}/v3")).collect(),
            member: Cell::new(0),
            timeouts: Cell::new(0),
            moved: Notify::new(),
            credentials: config.credentials.clone(),
            token: RefCell::default(),
        })
    }

    /// Takes up certificates that have been rotated. Those that are only half written can wait.
    async fn reload(&self) {
        let files = self.files.clone();
        if let Ok(Ok(texts)) = tokio::task::spawn_blocking(move || files.read()).await
            && texts != self.client.borrow().1
            && let Ok(new) = client(self.https, texts)
        {
            self.client.replace(new);
        }
    }

    /// Asks each member in turn until one answers. A refusal stands only if all of them refuse.
    async fn ask(&self, path: &str, request: &Value) -> Result<Value, Error> {
        if self.https {
            let _ = tokio::time::timeout(PATIENCE, self.reload()).await;
        }
        let mut problems = Vec::new();
        for _ in &self.urls {
            let member = self.member.get();
            let answer = async { body(self.open(member, path, request).await?).await };
            // A login is slow by design, and one that is given up only makes a busy member busier.
            let rounds =
                if self.credentials.is_some() { self.timeouts.get() / self.urls.len() } else { 0 };
            let answer = tokio::time::timeout(PATIENCE * (1 << rounds.min(3)), answer).await;
            self.timeouts.set(if answer.is_err() { self.timeouts.get() + 1 } else { 0 });
            problems.push(match answer {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(problem)) => problem,
                Err(_) => Error::Away("it does not answer".into()),
            });
            if self.member.get() == member {
                self.member.set((member + 1) % self.urls.len());
                self.moved.notify_waiters();
            }
        }
        Err(sum_up(problems))
    }

    /// Logs in where that is needed, and again where the token has run out.
    async fn open(&self, member: usize, path: &str, request: &Value) -> Result<Response, Error> {
        let Some(Credentials { user, secret }) = &self.credentials else {
            return self.post(member, path, request, None).await;
        };
        let token = self.token.borrow().clone().filter(|(from, _)| *from == member);
        if let Some((_, token)) = token {
            let response = self.post(member, path, request, Some(&token)).await?;
            if ![StatusCode::UNAUTHORIZED, StatusCode::BAD_REQUEST].contains(&response.status()) {
                return Ok(response);
            }
        }
        let login = json!({ "name": user, "password": secret.0 });
        let answer = body(self.post(member, "auth/authenticate", &login, None).await?).await?;
        let token = answer["token"].as_str().unwrap_or_default();
        self.token.replace(Some((member, token.to_owned())));
        self.post(member, path, request, Some(token)).await
    }

    async fn post(
        &self,
        member: usize,
        path: &str,
        request: &Value,
        token: Option<&str>,
    ) -> Result<Response, Error> {
        let url = format!("{}/{path}", self.urls[member]);
        let mut post = self.client.borrow().0.post(url).json(request);
        if let Some(token) = token {
            post = post.header(reqwest::header::AUTHORIZATION, token);
        }
        post.send().await.map_err(|error| match http::explain(&error) {
            problem if problem.to_lowercase().contains("certificate") => {
                Error::Refused(format!("{problem}; check --etcd-ca, --etcd-cert and --etcd-key"))
            }
            problem => Error::Away(problem),
        })
    }

    /// The entry, and the revision of the whole store.
    async fn range(&self, key: &str, keys_only: bool) -> Result<(Option<Entry>, u64), Error> {
        let answer = self
            .ask("kv/range", &json!({ "key": BASE64.encode(key), "keys_only": keys_only }))
            .await?;
        let entry = answer["kvs"].get(0).map(|pair| {
            let value = BASE64
                .decode(pair["value"].as_str().unwrap_or_default())
                .map_err(|_| not_etcd())?;
            Ok(Entry { value, revision: Revision(number(&pair["mod_revision"])?) })
        });
        Ok((entry.transpose()?, number(&answer["header"]["revision"])?))
    }

    /// Returns when the stream has said anything beyond that it is open, or has ended.
    async fn await_change(&self, key: &str, after: u64) -> Result<(), Error> {
        let watch = json!({ "create_request": { "key": BASE64.encode(key), "start_revision": (after + 1).to_string() } });
        let mut stream = self.open(self.member.get(), "watch", &watch).await?;
        let mut text = Vec::new();
        while let Ok(Some(chunk)) = stream.chunk().await {
            text.extend_from_slice(&chunk);
            if text.trim_ascii_end().contains(&b'\n') || text.len() > MAX_ANSWER {
                return Ok(());
            }
        }
        Err(Error::Away("a watch has broken".into()))
    }
}

impl Store for EtcdStore {
    async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        Ok(self.range(key, false).await?.0)
    }

    async fn watch(&self, key: &str, known: Option<Revision>) -> Result<Option<Revision>, Error> {
        let revision = |entry: Option<Entry>| entry.map(|entry| entry.revision);
        let (entry, now) = self.range(key, true).await?;
        if revision(entry.clone()) != known {
            return Ok(revision(entry));
        }
        tokio::select! {
            // Where watches never work, this is a poll, and not a spin.
            Err(_) | Ok(()) = async {
                let result = self.await_change(key, now).await;
                if result.is_err() {
                    tokio::time::sleep(WATCH_FOR / 30).await;
                }
                result
            } => {}
            () = self.moved.notified() => {}
            () = tokio::time::sleep(WATCH_FOR) => return Ok(known),
        }
        Ok(revision(self.range(key, true).await?.0))
    }

    async fn compare_and_swap(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: &[u8],
    ) -> Result<Revision, Error> {
        Self::check_size(value)?;
        let (key, expected) =
            (BASE64.encode(key), expected.map_or(0, |revision| revision.0).to_string());
        let request = json!({
            "compare": [{ "key": key, "target": "MOD", "result": "EQUAL", "mod_revision": expected }],
            "success": [{ "request_put": { "key": key, "value": BASE64.encode(value) } }],
        });
        let answer = self.ask("kv/txn", &request).await?;
        let revision = Revision(number(&answer["header"]["revision"])?);
        if answer["succeeded"] == true { Ok(revision) } else { Err(Error::Conflict) }
    }
}

fn client(https: bool, texts: TlsTexts) -> Result<(Client, TlsTexts), String> {
    Ok((http::client(https, texts.ca.as_deref(), texts.identity.as_ref())?, texts))
}

/// While any member is away, trying again may help. A refusal says more about the cause.
fn sum_up(problems: Vec<Error>) -> Error {
    let refusal = problems.iter().find(|problem| matches!(problem, Error::Refused(_)));
    let text = refusal.or(problems.last()).map(ToString::to_string).unwrap_or_default();
    match problems.iter().any(|problem| matches!(problem, Error::Away(_))) {
        true => Error::Away(text),
        false => Error::Refused(text),
    }
}

async fn body(response: Response) -> Result<Value, Error> {
    let status = response.status();
    let text = http::read(response, MAX_ANSWER).await.map_err(Error::Away)?;
    let answer: Option<Value> = serde_json::from_str(&text).ok();
    if status.is_success() {
        return answer.ok_or_else(not_etcd);
    }
    let message =
        answer.as_ref().and_then(|answer| answer["message"].as_str()).unwrap_or(text.trim());
    let problem = format!("{status}: {}", message.chars().take(200).collect::<String>());
    Err(match status.as_u16() {
        // A member that is still catching up. Another may answer.
        _ if message.contains("not supported for learner") => Error::Away(problem),
        404 | 405 => not_etcd(),
        400 | 401 | 403 | 412 => Error::Refused(format!(
            "{problem}; check --etcd-auth-file, that user's rights to the prefix, and whether etcd expects https://"
        )),
        _ => Error::Away(problem),
    })
}

fn number(text: &Value) -> Result<u64, Error> {
    text.as_str().and_then(|text| text.parse().ok()).ok_or_else(not_etcd)
}

fn not_etcd() -> Error {
    Error::Refused(
        "it is not etcd 3.4 or later with its JSON gateway on; check --rdzv-endpoint".into(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_learner_is_passed_over_and_a_refusal_is_not() {
        let answer = |message| {
            let text = json!({ "message": message }).to_string();
            body(hyper::Response::builder().status(400).body(text).unwrap().into())
        };
        let learner = answer("etcdserver: rpc not supported for learner").await;
        assert!(matches!(learner, Err(Error::Away(_))));
        assert!(matches!(answer("etcdserver: user name is empty").await, Err(Error::Refused(_))));
    }
}
