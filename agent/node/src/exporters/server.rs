//! The agent's HTTP: four routes that only read. The agent's own thread answers, so an answer shows
//! that it is alive.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::header::{ALLOW, CONTENT_TYPE, HOST, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use reknit_base::console::Console;
use reknit_network::peers;
use reknit_protocol::Address;
use tokio::sync::{Mutex, Semaphore, watch};

use super::caller;
use crate::status_cache::StatusCache;

/// Further ones wait, so that they cannot use up the agent's file descriptors.
const MAX_CLIENTS: usize = 64;
/// A connection carries one request, and ends after this long whatever its client does.
const CONNECTION: Duration = Duration::from_secs(5);
const MAX_HEAD: usize = 16 << 10;
/// The leader is asked no more often than this, however many ask here.
const STATUS_LASTS: Duration = Duration::from_millis(500);
/// Prometheus sends it, and so do the collectors that stand in for it.
const SCRAPER: &str = "x-prometheus-scrape-timeout-seconds";
const TEXT: &str = "text/plain; charset=utf-8";

/// When Prometheus last came, and whether it then learned that the job has finished.
pub(super) type Scrapes = watch::Sender<Option<(Instant, bool)>>;

struct Routes {
    status_cache: Rc<StatusCache>,
    scrapes: Scrapes,
    address: SocketAddr,
    /// Whether anyone may read `/status`. It quotes the script's exceptions, which may hold its data.
    is_public: bool,
    status: Mutex<Option<(Instant, Option<String>)>>,
}

pub(super) fn start(
    address: &Address,
    is_public: bool,
    status_cache: Rc<StatusCache>,
    scrapes: Scrapes,
    console: &Console,
) -> io::Result<()> {
    let listener =
        peers::adopt(std::net::TcpListener::bind((address.host.as_str(), address.port))?)?;
    let address = listener.local_addr()?;
    console.say(format!("HTTP is served at {address}"));
    let routes =
        Rc::new(Routes { status_cache, scrapes, address, is_public, status: Mutex::default() });
    let room = Arc::new(Semaphore::new(MAX_CLIENTS));
    tokio::task::spawn_local(async move {
        while let Ok(place) = Arc::clone(&room).acquire_owned().await {
            let (stream, routes) = (peers::accept(&listener).await, Rc::clone(&routes));
            let Ok(client) = stream.peer_addr() else { continue };
            let answer = hyper::service::service_fn(move |request| {
                let routes = Rc::clone(&routes);
                async move { Ok::<_, Infallible>(routes.answer(&request, client).await) }
            });
            tokio::task::spawn_local(async move {
                let (_place, mut builder) = (place, http1::Builder::new());
                let builder = builder.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD);
                tokio::time::timeout(
                    CONNECTION,
                    builder.serve_connection(TokioIo::new(stream), answer),
                )
                .await
            });
        }
    });
    Ok(())
}

impl Routes {
    async fn answer<B>(&self, request: &Request<B>, client: SocketAddr) -> Response<String> {
        let text = |status, text: &str| (status, TEXT, format!("{text}\n"));
        let unready = |why| text(StatusCode::SERVICE_UNAVAILABLE, why);
        let (status, kind, body) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                text(StatusCode::METHOD_NOT_ALLOWED, "these routes only read")
            }
            "/healthz" => text(StatusCode::OK, "ok"),
            "/readyz" => match self.status_cache.with(|job| job.ties.has_leader) {
                Some(true) => text(StatusCode::OK, "ok"),
                Some(false) => unready("this node hears no leader"),
                None => unready("the agent has no job"),
            },
            "/metrics" => match self.status_cache.scrape() {
                Ok(metrics) => {
                    if request.headers().contains_key(SCRAPER) {
                        self.scrapes
                            .send_replace(Some((Instant::now(), self.status_cache.has_finished())));
                    }
                    (StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", metrics)
                }
                Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
            },
            "/status" if !self.serves_status_to(client).await => text(
                StatusCode::FORBIDDEN,
                "/status is served only on loopback, to the job's user and root; \
                 use `reknit status`, or give --public-status",
            ),
            "/status" if self.address.ip().is_loopback() && is_for_a_name(request) => text(
                StatusCode::MISDIRECTED_REQUEST,
                "on loopback, ask for localhost or an address",
            ),
            "/status" => match self.status().await {
                Some(json) => (StatusCode::OK, "application/json", json),
                None => unready("the agent has no job"),
            },
            _ => text(StatusCode::NOT_FOUND, "there are /healthz, /readyz, /metrics and /status"),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        let headers =
            [(CONTENT_TYPE, kind), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (ALLOW, "GET, HEAD")];
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }

    async fn serves_status_to(&self, client: SocketAddr) -> bool {
        let server = self.address;
        let is_own = move || server.ip().is_loopback() && caller::is_own_user(client, server);
        self.is_public || tokio::task::spawn_blocking(is_own).await.unwrap_or(false)
    }

    async fn status(&self) -> Option<String> {
        let mut known = self.status.lock().await;
        if known.as_ref().is_none_or(|(at, _)| at.elapsed() > STATUS_LASTS) {
            let json =
                self.status_cache.status().await.map(|status| format!("{}\n", status.to_json()));
            *known = Some((Instant::now(), json));
        }
        known.clone()?.1
    }
}

/// A web page can point its own name at loopback, and would then read the job's error messages.
fn is_for_a_name<B>(request: &Request<B>) -> bool {
    let authority = request
        .headers()
        .get(HOST)
        .and_then(|host| hyper::http::uri::Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        !host.eq_ignore_ascii_case("localhost") && host.parse::<std::net::IpAddr>().is_err()
    })
}
