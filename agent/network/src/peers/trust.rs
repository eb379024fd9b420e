//! Opens a connection between two hosts of a job: the greeting, and with a secret, TLS 1.3.
//!
//! Every holder of the secret derives the same Ed25519 key from it, and a certificate for that key.
//! Each side presents that certificate and trusts no other.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use reknit_config::{JobSecret, SECRET_VARIABLE, Secret};
use reknit_protocol::wire::{self, Greeting};
use reknit_protocol::{Address, WorkerId};
use ring::pbkdf2;
use rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::link::Error;

const NAME: &str = "reknit";
const SALT: &[u8] = b"reknit job secret 1";
const ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).expect("not zero");
/// What stands before the seed in the PKCS #8 form of an Ed25519 key (RFC 8410, section 7).
const PKCS8_HEAD: [u8; 16] =
    [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];
const HANDSHAKE: Duration = Duration::from_secs(10);
/// The most peers whose refusal is told of.
const MAX_TOLD: usize = 64;

/// What listens at a port. The greeting says so, since an address may be old or mistyped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Store = 1,
    Agent = 2,
    Plane = 3,
    /// An operator's command, passed on by another agent. It comes to the port of `Agent`.
    Operator = 4,
}

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}
pub type Pipe = Box<dyn Io>;

pub enum Secured {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

impl Secured {
    pub fn io(&mut self) -> &mut dyn Io {
        match self {
            Self::Plain(stream) => stream,
            Self::Tls(stream) => stream,
        }
    }

    pub fn socket(&self) -> &TcpStream {
        match self {
            Self::Plain(stream) => stream,
            Self::Tls(stream) => stream.get_ref().0,
        }
    }

    pub fn into_pipe(self) -> Pipe {
        match self {
            Self::Plain(stream) => Box::new(stream),
            Self::Tls(stream) => stream,
        }
    }

    /// Leaves TLS behind. Each side must have read all that the other has sent through it.
    pub fn into_plain(self) -> Self {
        let Self::Tls(stream) = self else { return self };
        Self::Plain(match *stream {
            TlsStream::Client(stream) => stream.into_inner().0,
            TlsStream::Server(stream) => stream.into_inner().0,
        })
    }
}

#[derive(Clone)]
pub struct Trust {
    tls: Option<(TlsConnector, TlsAcceptor)>,
    /// What would make the secrets equal.
    advice: Arc<str>,
    /// The peers whose refusal has been told of.
    refused: Arc<Mutex<BTreeSet<IpAddr>>>,
    say: Arc<dyn Fn(String) + Send + Sync>,
}

impl Trust {
    /// `say` hears of peers that are refused, and must not block.
    pub fn new(
        secret: &JobSecret,
        say: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<Self, reknit_base::error::Error> {
        let copy = |path: &Path| {
            let host = super::host_name();
            format!(
                "this node, {host}, has its own in {}; copy one node's file to all others",
                path.display()
            )
        };
        let (secret, advice) = match secret {
            JobSecret::Insecure => (None, "give --insecure to all nodes or to none".into()),
            JobSecret::Given(secret, Some(path)) => (Some(secret.clone()), copy(path)),
            JobSecret::Given(secret, None) => {
                (Some(secret.clone()), format!("give all nodes the same {SECRET_VARIABLE}"))
            }
            JobSecret::Usual(path) => {
                let secret = super::secret::read_or_make(path.as_deref())?;
                (Some(secret), path.as_deref().map(copy).unwrap_or_default())
            }
        };
        let failed =
            |error| reknit_base::error::Error::Failed(format!("cannot set up TLS: {error}"));
        let tls = secret.as_ref().map(configure).transpose().map_err(failed)?;
        Ok(Self { tls, advice: advice.into(), refused: Arc::default(), say: Arc::new(say) })
    }

    pub fn none() -> Self {
        Self { tls: None, advice: "".into(), refused: Arc::default(), say: Arc::new(drop) }
    }

    pub fn has_secret(&self) -> bool {
        self.tls.is_some()
    }

    fn distrust(&self, why: &str) -> Error {
        Error::Distrust(format!("{why}: {}", self.advice))
    }

    /// The side that connects judges first, and the other learns of it by an alert.
    fn explain(&self, error: io::Error) -> Error {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_) | rustls::Error::AlertReceived(_)) => {
                self.distrust("it has another secret")
            }
            _ => error.into(),
        }
    }

    fn tell_of_refusal(&self, peer: IpAddr, why: &str) {
        let mut refused = self.refused.lock().unwrap_or_else(PoisonError::into_inner);
        if refused.len() < MAX_TOLD && refused.insert(peer) {
            (self.say)(format!("warning: a node at {peer} is refused, since {why}"));
        }
    }

    pub async fn connect(&self, address: &Address, service: Service) -> Result<Secured, Error> {
        let open = async {
            let mut stream = super::site::connect(address, service == Service::Plane).await?;
            self.greet(&mut stream, service).await?;
            let Some((connector, _)) = &self.tls else { return Ok(Secured::Plain(stream)) };
            let name = ServerName::try_from(NAME).map_err(io::Error::other)?;
            let stream = connector.connect(name, stream).await.map_err(|it| self.explain(it))?;
            Ok(Secured::Tls(Box::new(stream.into())))
        };
        tokio::time::timeout(HANDSHAKE, open).await.map_err(io::Error::from)?
    }

    pub async fn welcome(&self, stream: TcpStream, service: Service) -> Result<Secured, Error> {
        Ok(self.welcome_any(stream, service).await?.0)
    }

    /// Also says whether the client is an `Operator`.
    pub async fn welcome_any(
        &self,
        mut stream: TcpStream,
        service: Service,
    ) -> Result<(Secured, bool), Error> {
        let peer = stream.peer_addr()?.ip().to_canonical();
        let open = async {
            let is_operator = self.greet(&mut stream, service).await? == Service::Operator as u8;
            let Some((_, acceptor)) = &self.tls else {
                return Ok((Secured::Plain(stream), is_operator));
            };
            let stream = acceptor.accept(stream).await.map_err(|it| self.explain(it))?;
            Ok((Secured::Tls(Box::new(stream.into())), is_operator))
        };
        let opened = tokio::time::timeout(HANDSHAKE, open).await.map_err(io::Error::from)?;
        if let Err(Error::Distrust(why)) = &opened {
            self.tell_of_refusal(peer, why);
        }
        opened
    }

    /// Gives the peer's service.
    async fn greet(&self, stream: &mut TcpStream, service: Service) -> Result<u8, Error> {
        stream.set_nodelay(true)?;
        let greeting = Greeting::new(WorkerId(0)).encode();
        stream
            .write_all(&[&greeting[..], &[service as u8, u8::from(self.has_secret())]].concat())
            .await?;
        let mut bytes = [0; Greeting::SIZE + 2];
        stream.read_exact(&mut bytes).await?;
        let [greeting @ .., their_service, has_secret] = bytes;
        wire::agree(wire::VERSIONS, Greeting::decode(greeting)?.versions)?;
        let port = |service: u8| {
            if service == Service::Operator as u8 { Service::Agent as u8 } else { service }
        };
        match (has_secret != 0, self.has_secret()) {
            _ if port(their_service) != port(service as u8) => Err(wire::Error::NotReknit.into()),
            (true, false) => Err(self.distrust("it has a secret, and this node has none")),
            (false, true) => Err(Error::Distrust(
                "it has no secret, and this node has one: give --insecure to all nodes or to none"
                    .into(),
            )),
            _ => Ok(their_service),
        }
    }
}

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, but the other takes minutes to build"
)]
pub fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn configure(secret: &Secret) -> Result<(TlsConnector, TlsAcceptor), Box<dyn std::error::Error>> {
    let mut seed = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, SALT, secret.0.as_bytes(), &mut seed);
    let key = PrivatePkcs8KeyDer::from([&PKCS8_HEAD[..], &seed].concat());
    let pair = rcgen::KeyPair::from_pkcs8_der_and_sign_algo(&key, &rcgen::PKCS_ED25519)?;
    let certificate = rcgen::CertificateParams::new([NAME.to_owned()])?.self_signed(&pair)?;
    let chain = vec![certificate.der().clone()];
    let mut roots = RootCertStore::empty();
    roots.add(certificate.der().clone())?;
    let (roots, provider) = (Arc::new(roots), Arc::new(crypto()));

    let client = ClientConfig::builder_with_provider(Arc::clone(&provider))
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(Arc::clone(&roots))
        .with_client_auth_cert(chain.clone(), key.clone_key().into())?;
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots, Arc::clone(&provider)).build()?;
    let mut server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key.into())?;
    server.send_tls13_tickets = 0;
    Ok((Arc::new(client).into(), Arc::new(server).into()))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    fn trust(secret: &str) -> Trust {
        let given = JobSecret::Given(Secret(secret.into()), None);
        Trust::new(if secret.is_empty() { &JobSecret::Insecure } else { &given }, drop).unwrap()
    }

    /// What the client makes of the server, and whether the server takes the client.
    async fn meet(client: Trust, server: Trust) -> (Result<(), String>, bool) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address =
            Address { host: "127.0.0.1".into(), port: listener.local_addr().unwrap().port() };
        let serve = async {
            server.welcome(listener.accept().await.unwrap().0, Service::Store).await.is_ok()
        };
        let (connected, welcomed) = tokio::join!(client.connect(&address, Service::Store), serve);
        (connected.map(drop).map_err(|error| error.to_string()), welcomed)
    }

    #[tokio::test]
    async fn only_equal_secrets_connect() {
        assert_eq!(meet(trust("a"), trust("a")).await, (Ok(()), true));
        for (client, server, reason) in
            [("a", "b", "another secret"), ("", "a", "has none"), ("a", "", "no secret")]
        {
            let (connected, welcomed) = meet(trust(client), trust(server)).await;
            assert!(connected.unwrap_err().contains(reason) && !welcomed);
        }
    }

    #[tokio::test]
    async fn a_client_that_trusts_the_server_is_refused_without_the_key() {
        let ((connector, acceptor), (other, _)) =
            (trust("a").tls.unwrap(), trust("b").tls.unwrap());
        let mut config = ClientConfig::clone(connector.config());
        config.client_auth_cert_resolver = Arc::clone(&other.config().client_auth_cert_resolver);
        let client = Trust { tls: Some((Arc::new(config).into(), acceptor)), ..Trust::none() };
        assert!(!meet(client, trust("a")).await.1);
    }
}
