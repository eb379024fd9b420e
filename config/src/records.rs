//! Lists of records in a file, such as rules: each key is checked against a table, and each error
//! has its line.

use crate::Error;
use crate::tree::{Tree, line_of};
use crate::values::unknown;

/// What a key takes, as far as the JSON Schema tells.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    Text,
    Number,
    /// A time, a size or a part, which may be a bare number.
    Remediation,
    /// One of these names, each with what it means.
    Choice(fn() -> Vec<(&'static str, &'static str)>),
}

pub(crate) struct Field {
    pub(crate) key: &'static str,
    pub(crate) form: Form,
    pub(crate) takes_a_list: bool,
    pub(crate) help: &'static str,
}

impl Field {
    pub(crate) const fn one(key: &'static str, form: Form, help: &'static str) -> Self {
        Self { key, form, takes_a_list: false, help }
    }

    pub(crate) const fn list(key: &'static str, form: Form, help: &'static str) -> Self {
        Self { key, form, takes_a_list: true, help }
    }
}

/// A key as the tables have it.
pub(crate) fn normal(key: &str) -> String {
    key.trim().to_lowercase().replace('-', "_")
}

/// A key or an item in a file.
#[derive(Clone)]
pub(crate) struct Spot<'a> {
    file: &'a str,
    yaml: &'a str,
    path: Vec<usize>,
}

impl<'a> Spot<'a> {
    pub(crate) fn top(file: &'a str, yaml: &'a str) -> Self {
        Self { file, yaml, path: Vec::new() }
    }

    pub(crate) fn at(&self, position: usize) -> Self {
        Self { path: [&self.path[..], &[position]].concat(), ..*self }
    }

    fn place(&self) -> String {
        format!("{}:{}", self.file, line_of(self.yaml, &self.path).unwrap_or(1))
    }

    pub(crate) fn place_of(&self, key: &str) -> String {
        format!("{}: {key}", self.place())
    }

    pub(crate) fn refuse(&self, problem: impl Into<String>) -> Error {
        Error { place: self.place(), problem: problem.into() }
    }
}

pub(crate) struct Record<'a> {
    spot: Spot<'a>,
    entries: &'a [(String, Tree)],
}

/// The records in a list of at most `most` of what is called `noun`.
pub(crate) fn records<'a>(
    list: &'a Tree,
    spot: &Spot<'a>,
    (noun, most): (&str, usize),
    fields: &[Field],
) -> Result<Vec<Record<'a>>, Error> {
    let first = fields[0].key;
    let form =
        format!("write each {noun} as `- {first}: ...`, with its other keys below `{first}`");
    let items = match list {
        Tree::List(items) if items.len() > most => {
            return Err(spot.refuse(format!("there may be {most} {noun}s at most")));
        }
        Tree::List(items) => &items[..],
        Tree::Text(text) if text.is_empty() => &[],
        _ => return Err(spot.refuse(form)),
    };
    let record = |(at, item)| Record::new(item, spot.at(at), (noun, &form), fields);
    items.iter().enumerate().map(record).collect()
}

impl<'a> Record<'a> {
    /// `form` says how to write one.
    pub(crate) fn new(
        item: &'a Tree,
        spot: Spot<'a>,
        (noun, form): (&str, &str),
        fields: &[Field],
    ) -> Result<Self, Error> {
        let Tree::Map(entries) = item else { return Err(spot.refuse(form)) };
        for (at, (key, _)) in entries.iter().enumerate() {
            if fields.iter().all(|field| field.key != normal(key)) {
                return Err(spot.at(at).refuse(unknown(
                    "key",
                    key,
                    fields.iter().map(|f| f.key.to_owned()),
                )));
            } else if entries[..at].iter().any(|(earlier, _)| normal(earlier) == normal(key)) {
                let next = format!(", or begin the next {noun} with `-`");
                let next = if noun.is_empty() { "" } else { &next };
                return Err(spot.at(at).refuse(format!("`{key}` is given twice; keep one{next}")));
            }
        }
        Ok(Self { spot, entries })
    }

    /// What a key holds, where that is more than values.
    pub(crate) fn inner(&self, key: &str) -> Option<(&'a Tree, Spot<'a>)> {
        let at = self.entries.iter().position(|(given, _)| normal(given) == key)?;
        Some((&self.entries[at].1, self.spot.at(at)))
    }

    fn find(&self, key: &str) -> Option<(usize, &Tree)> {
        let at = self.entries.iter().position(|(given, _)| normal(given) == key)?;
        Some((at, &self.entries[at].1))
    }

    /// At that key, or at the record's first line if it lacks the key.
    pub(crate) fn refuse(&self, key: &str, problem: impl Into<String>) -> Error {
        match self.find(key) {
            Some((at, _)) => {
                Error { place: self.spot.at(at).place_of(key), problem: problem.into() }
            }
            None => self.spot.refuse(problem),
        }
    }

    pub(crate) fn get<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let parsed = self.find(key).map(|(_, value)| match value.text().map(str::trim) {
            Some("") => Err(EMPTY.to_owned()),
            Some(text) => parse(text),
            None => {
                Err("it takes one value; put one that begins with `[` or `{` in 'quotes'".into())
            }
        });
        parsed.transpose().map_err(|problem| self.refuse(key, problem))
    }

    /// One value, several with commas between, or a list.
    pub(crate) fn list<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Vec<T>, Error> {
        let texts: Option<Vec<&str>> = match self.find(key) {
            None => return Ok(Vec::new()),
            Some((_, Tree::List(items))) => items.iter().map(Tree::text).collect(),
            Some((_, other)) => other.text().map(|text| text.split(',').collect()),
        };
        let texts = texts.ok_or_else(|| self.refuse(key, "it takes one value or a list"))?;
        // An empty condition would match every fault.
        if texts.iter().all(|text| text.trim().is_empty()) {
            return Err(self.refuse(key, EMPTY));
        }
        let parsed: Result<_, String> = texts.into_iter().map(|text| parse(text.trim())).collect();
        parsed.map_err(|problem| self.refuse(key, problem))
    }
}

const EMPTY: &str = "it has no value; give one, or leave the key out";
