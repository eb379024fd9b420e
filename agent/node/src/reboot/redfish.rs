//! Restarts a machine through its management controller, in a way that the controller offers.

use reknit_config::Credentials;
use reknit_network::http;
use reqwest::{Client, Url};
use serde_json::{Value, json};

const RESET: &str = "/Actions/ComputerSystem.Reset";
/// Those that need no help from the broken system come first. Off and then on is not among them,
/// since nobody would be left to send the second.
const RESTARTS: [&str; 4] = ["ForceRestart", "PowerCycle", "FullPowerCycle", "GracefulRestart"];
const MAX_ANSWER: usize = 1 << 20;

/// Where to post, and what. A controller that does not say what it allows gets the first choice.
pub(super) async fn reset(
    client: &Client,
    system: &Url,
    credentials: Option<&Credentials>,
) -> Result<(Url, Value), String> {
    // An answer gives only a path, so the password stays with this host.
    let at = |path: &str| {
        let mut url = system.clone();
        url.set_path(path);
        url
    };
    let read = async |path: &str| {
        let request = http::signed(client.get(at(path)).timeout(http::TIMEOUT), credentials);
        let response = request.send().await.ok()?.error_for_status().ok()?;
        serde_json::from_str::<Value>(&http::read(response, MAX_ANSWER).await.ok()?).ok()
    };
    let path = system.path().trim_end_matches('/').trim_end_matches(RESET);
    let described = read(path).await.unwrap_or_default();
    let action = &described["Actions"]["#ComputerSystem.Reset"];
    let mut allowed = action["ResetType@Redfish.AllowableValues"].clone();
    if let (Value::Null, Some(info)) = (&allowed, action["@Redfish.ActionInfo"].as_str()) {
        let info = read(info).await.unwrap_or_default();
        let mut parameters = info["Parameters"].as_array().into_iter().flatten();
        let kind = parameters.find(|parameter| parameter["Name"] == "ResetType");
        allowed = kind.map_or(Value::Null, |kind| kind["AllowableValues"].clone());
    }
    let is_allowed = |kind: &&str| allowed.as_array().is_none_or(|all| all.contains(&json!(kind)));
    let kind = RESTARTS.into_iter().find(is_allowed).ok_or_else(|| {
        let allowed = allowed.to_string();
        format!("its controller allows no restart, only {allowed:.200}; give --reboot-command")
    })?;
    let target = action["target"].as_str().map_or_else(|| format!("{path}{RESET}"), String::from);
    Ok((at(&target), json!({ "ResetType": kind })))
}
