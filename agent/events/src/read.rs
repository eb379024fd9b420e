//! Reads an event log back, with the older parts that rotation has left beside it.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use reknit_base::error::Error;
use serde::Deserialize;

use super::file::rotated;
use super::record::{Record, VERSION};

/// A plan of the largest job is less.
const MAX_LINE: u64 = 64 << 20;

#[derive(Deserialize)]
struct Head {
    version: u32,
}

/// Oldest first.
pub fn parts(path: &Path) -> Vec<PathBuf> {
    let older = (1..).map(|age| rotated(path, age)).take_while(|part| part.is_file());
    let mut parts: Vec<_> = [path.to_owned()].into_iter().chain(older).collect();
    parts.reverse();
    parts
}

/// Hands each event to `take`, and gives the number of lines that cannot be read.
pub fn read(path: &Path, mut take: impl FnMut(Record) -> Result<(), String>) -> Result<u32, Error> {
    let refuse = |problem: String| Error::WrongCall(format!("{}: {problem}", path.display()));
    let unreadable = |error| refuse(format!("cannot read the event log: {error}"));
    let (mut has_events, mut broken, mut bytes) = (false, 0, Vec::new());
    for part in parts(path) {
        let mut reader = BufReader::new(File::open(part).map_err(unreadable)?);
        while reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut bytes).map_err(unreadable)? > 0
        {
            let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
            let record = serde_json::from_slice::<Record>(text);
            let of_any_format = |_| serde_json::from_slice(text).map(|head: Head| head.version);
            match (record.as_ref().map(|it| it.version).or_else(of_any_format), record) {
                _ if bytes.len() as u64 == MAX_LINE => {
                    return Err(refuse(format!("a line has {MAX_LINE} bytes at most")));
                }
                (Ok(version), _) if version > VERSION => {
                    return Err(refuse(format!(
                        "its format is version {version}, and this release reads {VERSION}; use a newer one"
                    )));
                }
                (_, Ok(record)) => {
                    has_events = true;
                    take(record).map_err(refuse)?;
                }
                // A job that was killed may have left half a line.
                _ => broken += u32::from(!text.is_empty()),
            }
            bytes.clear();
        }
    }
    if has_events {
        Ok(broken)
    } else {
        Err(refuse("it has no events; give a file that --events has written, in UTF-8".into()))
    }
}
