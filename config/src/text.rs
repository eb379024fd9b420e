//! Reads a small file of UTF-8 text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Gives it without a byte order mark. An error completes a sentence whose subject is the file.
pub(crate) fn read(path: &Path, most_bytes: u64) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(most_bytes + 1).read_to_end(&mut bytes));
    if read.map_err(|error| format!("cannot be read: {error}"))? as u64 > most_bytes {
        return Err(format!("may have {most_bytes} bytes at most"));
    }
    let text = String::from_utf8(bytes).or(Err("is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
