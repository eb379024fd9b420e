//! Posts events to the operator's URL. Only the leader does, so each goes out once.

use reknit_base::console::Console;
use reknit_config::Webhook;
use reknit_network::http;
use reqwest::Url;

use super::EventSender;
use crate::status_cache::StatusCache;

pub(super) fn start(
    config: &Webhook,
    status_cache: &StatusCache,
    console: &Console,
) -> Result<(), String> {
    let Webhook { url, kinds, credentials, ca } = config.clone();
    let url =
        Url::parse(&url).map_err(|error| format!("--webhook: the URL is malformed: {error}"))?;
    let client = http::client(url.scheme() == "https", ca.as_deref(), None)?;
    let request = move || Ok(http::signed(client.post(url.clone()), credentials.as_ref()));
    let event_sender = EventSender::start("webhook", status_cache, console, request);
    status_cache.listen(move |job, told, record| {
        if job.ties.leads && kinds.contains(&told.kind.as_str()) {
            let mut body = record.to_json();
            let line = told.line.as_deref().or(body["message"].as_str()).unwrap_or(&told.kind);
            // Chat services show `text`, and would take these three for markup or a mention.
            let text = format!("job {}: {line}", job.name).replace('&', "&amp;");
            body["text"] = text.replace('<', "&lt;").replace('>', "&gt;").into();
            event_sender.post(body);
        }
    });
    Ok(())
}
