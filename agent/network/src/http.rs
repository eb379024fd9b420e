//! The HTTP client for etcd, Kubernetes, webhooks, probes and reboot actions.

use std::error::Error;
use std::time::Duration;

use reknit_config::{Credentials, Secret};
use reqwest::{Certificate, Client, Identity, RequestBuilder, Response};

/// How long a request may take that no recovery waits for.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// It goes only where it is told: through no proxy, and after no redirect.
pub fn client(https: bool, ca: Option<&str>, identity: Option<&Secret>) -> Result<Client, String> {
    let _ = crate::peers::crypto().install_default();
    let mut builder = Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let unusable = |what: &str, error| format!("{what} cannot be used: {}", explain(&error));
    if let Some(ca) = ca {
        let roots = Certificate::from_pem_bundle(ca.as_bytes());
        builder = builder.tls_certs_only(roots.map_err(|error| unusable("the CA file", error))?);
    } else if !https {
        // A container may have no certificates to load.
        builder = builder.tls_certs_only([]);
    }
    if let Some(Secret(pem)) = identity {
        let identity = Identity::from_pem(pem.as_bytes());
        builder = builder
            .identity(identity.map_err(|error| unusable("the certificate or its key", error))?);
    }
    builder.build().map_err(|error| unusable("the TLS settings", error))
}

pub fn signed(request: RequestBuilder, credentials: Option<&Credentials>) -> RequestBuilder {
    match credentials {
        Some(Credentials { user: Some(user), secret }) => request.basic_auth(user, Some(&secret.0)),
        Some(Credentials { user: None, secret }) => request.bearer_auth(&secret.0),
        None => request,
    }
}

pub async fn read(mut response: Response, limit: usize) -> Result<String, String> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| explain(&error))? {
        if bytes.len() + chunk.len() > limit {
            return Err(format!("its answer is over the limit of {limit} bytes"));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The innermost cause. The outer ones say less, and quote the URL, which may hold a token.
pub fn explain(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.last().map_or_else(|| "the request failed".into(), ToString::to_string)
}
