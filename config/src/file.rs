//! Reads a YAML file of settings: one flat mapping, whose keys are the flags' names.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_yaml::Value;

use crate::Error;
use crate::layers::Given;
use crate::settings::{SETTINGS, Setting};
use crate::values::unknown;

const MAX_BYTES: u64 = 64 << 10;

pub(crate) fn read(path: &Path) -> Result<BTreeMap<&'static str, Given>, Error> {
    let place = path.display().to_string();
    let refuse = |problem: String| Error { place: place.clone(), problem };
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(format!("cannot read the config file: {error}")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse(format!("a config file has {MAX_BYTES} bytes at most")));
    }
    let text =
        decode(bytes).ok_or_else(|| refuse("this is not UTF-8 text; save it as UTF-8".into()))?;
    let text = tidy(&text);
    let entries = serde_yaml::from_str::<Option<Entries>>(&text).map_err(|error| {
        let message = error.to_string();
        let problem = message.split(" at line ").next().unwrap_or_default().to_owned();
        match error.location() {
            Some(at) => Error { place: format!("{place}:{}", at.line()), problem },
            None => refuse(problem),
        }
    })?;
    let given = |(setting, text): (&'static Setting, String)| {
        (setting.name, Given { text, place: format!("{place}: {}", setting.key()) })
    };
    Ok(entries.map_or_else(Vec::new, |entries| entries.0).into_iter().map(given).collect())
}

/// UTF-8, or UTF-16 with its mark, as some Windows programs save it.
pub(crate) fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
}

/// Drops the byte order mark, and puts the spaces that YAML wants for what looks like them.
fn tidy(text: &str) -> String {
    // The width that the last line's indent was given, whether it had a tab, and its text.
    let (mut above, mut last) = ((0, false), String::new());
    let lines = text.trim_start_matches('\u{feff}').lines().map(|line| {
        let line = line.replacen(":\u{a0}", ": ", 1);
        let rest = line.trim_start_matches([' ', '\t', '\u{a0}']);
        let indent = &line[..line.len() - rest.len()];
        let (mut width, has_tab) = (indent.chars().count(), indent.contains('\t'));
        // A tab has no width to compare, so beside an indented line it means the same depth.
        if width > 0 && above.0 > 0 && (has_tab != above.1 || indent == last) {
            width = above.0;
        }
        if !rest.is_empty() && !rest.starts_with('#') {
            (above, last) = ((width, has_tab), indent.to_owned());
        }
        format!("{}{rest}\n", " ".repeat(width))
    });
    lines.collect()
}

struct Entries(Vec<(&'static Setting, String)>);

struct Key(&'static Setting);

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct KeyVisitor;
        impl Visitor<'_> for KeyVisitor {
            type Value = Key;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("the name of a setting")
            }

            fn visit_str<E: de::Error>(self, key: &str) -> Result<Key, E> {
                let name = key.trim().to_lowercase().replace('_', "-");
                let found = SETTINGS.iter().find(|setting| setting.name == name).map(Key);
                found.ok_or_else(|| {
                    E::custom(unknown("key", key, SETTINGS.iter().map(Setting::key)))
                })
            }
        }
        deserializer.deserialize_str(KeyVisitor)
    }
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct EntriesVisitor;
        impl<'de> Visitor<'de> for EntriesVisitor {
            type Value = Entries;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("lines of the form `key: value`")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Entries, A::Error> {
                let mut entries: Vec<(&Setting, String)> = Vec::new();
                while let Some((Key(setting), value)) = map.next_entry::<Key, Value>()? {
                    let refuse =
                        |problem| de::Error::custom(format!("`{}` {problem}", setting.key()));
                    if entries.iter().any(|(seen, _)| seen.name == setting.name) {
                        return Err(refuse("is given twice; keep one"));
                    }
                    let takes_keys = matches!(setting.name, "rdzv-conf" | "mesh");
                    entries.push((
                        setting,
                        as_flag(&value)
                            .filter(|_| takes_keys || !value.is_mapping())
                            .ok_or_else(|| refuse("takes one value or a list"))?,
                    ));
                }
                Ok(Entries(entries))
            }
        }
        deserializer.deserialize_map(EntriesVisitor)
    }
}

/// A value as it would stand on the command line, where a comma within an item is doubled.
fn as_flag(value: &Value) -> Option<String> {
    let scalar = |value: &Value| match value {
        Value::Null => Some(String::new()),
        Value::Bool(on) => Some(on.to_string()),
        Value::Number(number) => Some(number.to_string()),
        Value::String(text) => Some(text.clone()),
        _ => None,
    };
    if let Value::Mapping(pairs) = value {
        let pair = |(key, value)| Some(format!("{}={}", scalar(key)?, scalar(value)?));
        return Some(pairs.iter().map(pair).collect::<Option<Vec<_>>>()?.join(","));
    }
    let Value::Sequence(items) = value else { return scalar(value) };
    let items: Option<Vec<String>> =
        items.iter().map(|item| Some(scalar(item)?.replace(',', ",,"))).collect();
    Some(items?.join(","))
}
