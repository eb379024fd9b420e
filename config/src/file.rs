//! Reads a YAML file of settings: a mapping whose keys are the flags' names, `rules` and `probes`.

use std::collections::BTreeMap;
use std::path::Path;

use reknit_policies::Rule;

use crate::layers::Given;
use crate::records::{Spot, normal};
use crate::settings::{SETTINGS, Setting};
use crate::tree::Tree;
use crate::values::unknown;
use crate::{Error, Probe, probes, rules, text};

const MAX_BYTES: u64 = 64 << 10;
const MAX_OPEN_BRACKETS: usize = 1000;
/// The keys that hold a list, and have no flag.
const LISTS: [&str; 3] = ["rules", "probes", "args"];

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
    text::read(path, MAX_BYTES).map_err(|problem| Error {
        place: path.display().to_string(),
        problem: format!("the {what} {problem}"),
    })
}

/// `what` names the kind of file.
pub(crate) fn read_yaml<T>(
    path: &Path,
    what: &str,
    interpret: fn(&Tree, &Spot<'_>) -> Result<T, Error>,
) -> Result<T, Error> {
    let (name, yaml) = (path.display().to_string(), read_text(path, what)?);
    // YAML takes this one for a letter, so the file might parse, and mean something else.
    if let Some(error) = wrong_blank(&name, &yaml, '\u{a0}', "a non-breaking space") {
        return Err(error);
    }
    let tree = parse(&name, &yaml)
        .map_err(|error| wrong_blank(&name, &yaml, '\t', "a tab").unwrap_or(error))?;
    interpret(&tree, &Spot::top(&name, &yaml))
}

/// Names the first line that has `blank` where YAML wants spaces: in its indent, or after its key.
fn wrong_blank(name: &str, yaml: &str, blank: char, called: &str) -> Option<Error> {
    let has_it = |line: &str| {
        let rest = line.trim_start_matches([' ', '-']);
        let value = rest.split_once(':').filter(|_| blank != '\t' && !rest.starts_with('#'));
        rest.starts_with(blank) || value.is_some_and(|(_, value)| value.starts_with(blank))
    };
    Some(Error {
        place: format!("{name}:{}", yaml.lines().position(has_it)? + 1),
        problem: format!("this line has {called} where YAML takes only spaces; replace it"),
    })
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
    Tree::parse(yaml).map_err(|error| {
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
                let problem =
                    r#"`args` is a list with an item for each word, as in [--steps, "100"]"#;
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
