//! The event log's file. It rotates, and a write that fails costs only its own line.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use reknit_config::EventFile;

pub(super) struct LogFile {
    config: EventFile,
    file: File,
    /// A job that was killed, or whose disk was full, may have left half a line.
    is_torn: bool,
}

/// The name that a full log has after `age` rotations.
pub(super) fn rotated(path: &Path, age: u32) -> PathBuf {
    if age == 0 { path.to_owned() } else { path.with_added_extension(age.to_string()) }
}

impl LogFile {
    pub(super) fn open(config: &EventFile) -> io::Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(&config.path)?;
        Ok(Self { config: config.clone(), is_torn: is_torn(&file), file })
    }

    pub(super) fn append(&mut self, line: &str) -> io::Result<()> {
        let size = self.file.metadata()?.len();
        // A log that cannot be rotated grows, which loses nothing.
        if size > 0 && self.config.max_size.is_some_and(|most| size + line.len() as u64 >= most) {
            let _ = self.rotate();
        }
        let written = self
            .file
            .write_all(format!("{}{line}\n", if self.is_torn { "\n" } else { "" }).as_bytes());
        self.is_torn = written.is_err() && is_torn(&self.file);
        written
    }

    /// A link, such as /dev/stdout, is not the log's to rename.
    fn rotate(&mut self) -> io::Result<()> {
        let EventFile { path, keep, .. } = &self.config;
        match std::fs::symlink_metadata(path) {
            Ok(metadata) if !metadata.is_file() => return Ok(()),
            Ok(_) => {
                let gap = (1..*keep).find(|&age| !rotated(path, age).exists()).unwrap_or(*keep);
                (0..gap).rev().try_for_each(|age| {
                    std::fs::rename(rotated(path, age), rotated(path, age + 1))
                })?;
            }
            // An earlier rotation has got no further than this, or someone has moved the file.
            Err(_) => {}
        }
        *self = Self::open(&self.config)?;
        Ok(())
    }
}

fn is_torn(file: &File) -> bool {
    let (length, mut last) = (file.metadata().map_or(0, |metadata| metadata.len()), [b'\n']);
    length > 0 && file.read_exact_at(&mut last, length - 1).is_ok() && last != [b'\n']
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_log_moves_down_the_line_and_no_event_is_split_or_lost() {
        let folder = tempfile::tempdir().unwrap();
        let config = EventFile { path: folder.path().join("e.jsonl"), max_size: Some(10), keep: 2 };
        std::fs::write(&config.path, "to").unwrap();
        let mut log = LogFile::open(&config).unwrap();
        let read = |age| std::fs::read_to_string(rotated(&config.path, age)).ok();
        log.append("aaa").unwrap();
        assert_eq!(read(0).unwrap(), "to\naaa\n");
        ["bbb", "ccc", "ddd", "eee", "fff"].into_iter().for_each(|line| log.append(line).unwrap());
        let kept = [Some("fff\n"), Some("ddd\neee\n"), Some("bbb\nccc\n"), None];
        assert_eq!([0, 1, 2, 3].map(read), kept.map(|text| text.map(String::from)));
    }
}
