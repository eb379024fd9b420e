//! Reads a YAML file of settings: a mapping whose keys are the flags' names, `rules` and `probes`.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use reknit_policies::Rule;

use crate::layers::Given;
use crate::records::{Spot, normal};
use crate::settings::{SETTINGS, Setting};
use crate::tree::Tree;
use crate::values::unknown;
use crate::{Error, Probe, probes, rules};

const MAX_BYTES: u64 = 64 << 10;
const MAX_OPEN_BRACKETS: usize = 1000;
/// The keys that hold a list, and have no flag.
const LISTS: [&str; 3] = ["rules", "probes", "args"];
/// The keys that hold records, here or in a drill's file.
const NESTED: [&str; 4] = ["rules", "probes", "faults", "expect"];
/// What a tab may stand for in those lists, in the order in which it is tried.
const TAB_WIDTHS: [usize; 3] = [2, 4, 8];

#[derive(Debug, Default)]
pub(crate) struct File {
    pub(crate) settings: BTreeMap<&'static str, Given>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) probes: Vec<Probe>,
    pub(crate) args: Vec<String>,
}

pub(crate) fn read(path: &Path) -> Result<File, Error> {
    read_yaml(path, "config file", settings)
}

pub(crate) fn read_text(path: &Path, what: &str) -> Result<String, Error> {
    let refuse = |problem: String| Error { place: path.display().to_string(), problem };
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(format!("cannot read the {what}: {error}")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(refuse(format!("a {what} has {MAX_BYTES} bytes at most")));
    }
    decode(bytes).ok_or_else(|| refuse("this is not UTF-8 text; save it as UTF-8".into()))
}

/// Reads YAML as people save it. `what` names the kind of file.
pub(crate) fn read_yaml<T>(
    path: &Path,
    what: &str,
    interpret: fn(&Tree, &Spot<'_>) -> Result<T, Error>,
) -> Result<T, Error> {
    let (name, text) = (path.display().to_string(), read_text(path, what)?);
    let [first, others @ ..] = TAB_WIDTHS;
    let mut retries = others.into_iter().filter(|_| text.contains('\t'));
    let with_tabs_of = |width| {
        let yaml = tidy(&text, width);
        interpret(&parse(&name, &yaml)?, &Spot::top(&name, &yaml))
    };
    with_tabs_of(first)
        .or_else(|error| retries.find_map(|width| with_tabs_of(width).ok()).ok_or(error))
}

fn parse(name: &str, yaml: &str) -> Result<Tree, Error> {
    // The parser's time grows with the square of the depth, and its own limit comes only at the end.
    let mut depth = 0usize;
    let is_too_deep = |sign| {
        depth = match sign {
            '[' | '{' => depth + 1,
            ']' | '}' => depth.saturating_sub(1),
            _ => depth,
        };
        depth > MAX_OPEN_BRACKETS
    };
    if yaml.chars().any(is_too_deep) {
        let problem = format!("over {MAX_OPEN_BRACKETS} brackets are open at once; close them");
        return Err(Error { place: name.into(), problem });
    }
    serde_yaml::from_str(yaml).map_err(|error| {
        let line = error.location().map(|at| format!(":{}", at.line())).unwrap_or_default();
        let problem = error.to_string().split(" at line ").next().unwrap_or_default().to_owned();
        let hint = match &problem {
            problem if problem.contains("escape") => "; put a pattern in 'single quotes'",
            problem if problem.contains("not allowed") || problem.contains("did not find") => {
                "; check the indent, and put a value with `: ` or `[` in 'quotes'"
            }
            _ => "",
        };
        Error { place: format!("{name}{line}"), problem: problem + hint }
    })
}

fn arguments(list: &Tree) -> Option<Vec<String>> {
    match list {
        Tree::List(items) => items.iter().map(|item| item.text().map(String::from)).collect(),
        other => other.text()?.is_empty().then(Vec::new),
    }
}

fn settings(tree: &Tree, top: &Spot<'_>) -> Result<File, Error> {
    let mut file = File::default();
    let entries = match tree {
        Tree::Map(entries) => entries,
        Tree::Text(text) if text.is_empty() => return Ok(file),
        _ => return Err(top.refuse("write lines of the form `key: value`")),
    };
    for (at, (key, value)) in entries.iter().enumerate() {
        let (spot, wanted) = (top.at(at), normal(key));
        if entries[..at].iter().any(|(earlier, _)| normal(earlier) == wanted) {
            return Err(spot.refuse(format!("`{wanted}` is given twice; keep one")));
        }
        match (wanted.as_str(), SETTINGS.iter().find(|setting| setting.key() == wanted)) {
            ("rules", _) => file.rules = rules::read(value, &spot)?,
            ("probes", _) => file.probes = probes::read(value, &spot)?,
            ("args", _) => {
                let problem = "`args` is a list with an item for each word, as in [--steps, 100]";
                file.args = arguments(value).ok_or_else(|| spot.refuse(problem))?;
            }
            (_, Some(setting)) => {
                let text = as_flag(value)
                    .filter(|_| setting.takes_keys() || !matches!(value, Tree::Map(_)));
                let text = text
                    .ok_or_else(|| spot.refuse(format!("`{wanted}` takes one value or a list")))?;
                file.settings.insert(setting.name, Given { text, place: spot.place_of(&wanted) });
            }
            ("faults" | "expect", _) => {
                let advice = "to check a drill, run `reknit drill FILE --dry-run` beside its job";
                return Err(spot.refuse(format!("`{key}` is a key of a drill; {advice}")));
            }
            _ if rules::FIELDS.iter().any(|field| field.key == wanted) => {
                return Err(
                    spot.refuse(format!("`{key}` is a key of a rule; indent it under `rules`"))
                );
            }
            _ => {
                let known = SETTINGS.iter().map(Setting::key).chain(LISTS.map(String::from));
                return Err(spot.refuse(unknown("key", key, known)));
            }
        }
    }
    Ok(file)
}

/// UTF-8, or UTF-16 with its mark, as some Windows programs save it.
pub fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
}

/// Drops the byte order mark, and puts the spaces that YAML wants for what looks like them.
fn tidy(text: &str, tab: usize) -> String {
    const BLANKS: [char; 3] = [' ', '\t', '\u{a0}'];
    // The width that the last line's indent was given, whether it had a tab, and its text.
    let (mut above, mut last, mut is_nested) = ((0, false), String::new(), false);
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines = text.split_terminator(['\n', '\r']).map(|line| {
        let line = line.replacen(":\u{a0}", ": ", 1);
        let rest = line.trim_start_matches(BLANKS);
        let indent = &line[..line.len() - rest.len()];
        if let Some((key, _)) =
            rest.split_once(':').filter(|_| line.starts_with(char::is_alphabetic))
        {
            is_nested = NESTED.contains(&normal(key).as_str());
        }
        if is_nested {
            let rest =
                rest.strip_prefix('-').filter(|item| item.starts_with(BLANKS)).unwrap_or(rest);
            let (lead, rest) = line.split_at(line.len() - rest.trim_start_matches(BLANKS).len());
            let widen = |mut lead: String, blank| {
                let width = if blank == '\t' { tab - lead.len() % tab } else { 1 };
                lead.extend(std::iter::repeat_n(if blank == '-' { '-' } else { ' ' }, width));
                lead
            };
            return format!("{}{rest}\n", lead.chars().fold(String::new(), widen));
        }
        let (mut width, has_tab) = (indent.chars().count(), indent.contains('\t'));
        // Elsewhere there is one depth, so beside an indented line a tab means the same.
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

/// A value as it would stand on the command line, where a comma within an item is doubled.
fn as_flag(value: &Tree) -> Option<String> {
    let parts: Option<Vec<String>> = match value {
        Tree::Text(text) => return Some(text.clone()),
        Tree::Map(pairs) => {
            pairs.iter().map(|(key, value)| Some(format!("{key}={}", value.text()?))).collect()
        }
        Tree::List(items) => {
            items.iter().map(|item| Some(item.text()?.replace(',', ",,"))).collect()
        }
    };
    Some(parts?.join(","))
}
