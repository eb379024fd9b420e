//! The embedded store's file. Each write is on disk before it is answered.
//!
//! After a line with the format's version come the writes in order. Each is its length (4 bytes),
//! a checksum of the length (4), a checksum of the rest (8), and then key and entry as postcard.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use reknit_protocol::wire;
use twox_hash::XxHash3_64;

use super::Entry;

const FIRST_LINE: &str = "reknit journal 1\n";
/// The file is written anew once it has grown by this much, and by its own size.
const SLACK: u64 = 1 << 20;

type Entries = BTreeMap<String, Entry>;

pub struct Journal {
    path: PathBuf,
    /// None after a write that failed, and may have left half a record.
    file: Option<File>,
    length: u64,
    compact_length: u64,
}

impl Journal {
    pub fn open(path: &Path) -> io::Result<(Self, Entries)> {
        let mut file =
            File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
        lock(&file)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let entries = if bytes.is_empty() {
            Entries::new()
        } else {
            replay(&bytes).map_err(io::Error::other)?
        };
        let mut journal = Self { path: path.to_owned(), file: None, length: 0, compact_length: 0 };
        journal.file = Some(journal.compact(&entries)?);
        Ok((journal, entries))
    }

    /// `entries` is what the store holds before this write.
    pub fn append(&mut self, key: &str, entry: &Entry, entries: &Entries) -> io::Result<()> {
        let mut file = match self.file.take() {
            Some(file) if self.length <= self.compact_length * 2 + SLACK => file,
            _ => self.compact(entries)?,
        };
        let record = record(key, entry)?;
        file.write_all(&record)?;
        file.sync_data()?;
        (self.file, self.length) = (Some(file), self.length + record.len() as u64);
        Ok(())
    }

    fn compact(&mut self, entries: &Entries) -> io::Result<File> {
        let mut bytes = FIRST_LINE.as_bytes().to_vec();
        for (key, entry) in entries {
            bytes.extend(record(key, entry)?);
        }
        (self.length, self.compact_length) = (bytes.len() as u64, bytes.len() as u64);
        reknit_base::state::replace(&self.path, &bytes).and_then(|file| lock(&file).map(|()| file))
    }
}

/// Two hosts may share a folder. Not every file system has locks.
fn lock(file: &File) -> io::Result<()> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(io::Error::other("another store is using it")),
        _ => Ok(()),
    }
}

fn record(key: &str, entry: &Entry) -> io::Result<Vec<u8>> {
    let body = wire::encode(&(key, entry)).map_err(io::Error::other)?;
    let length = (body.len() as u32).to_le_bytes();
    Ok([
        &length,
        &XxHash3_64::oneshot(&length).to_le_bytes()[..4],
        &XxHash3_64::oneshot(&body).to_le_bytes(),
        &body,
    ]
    .concat())
}

/// A crash may leave the last record unfinished, and that one was never answered. Damage before it
/// would take answered writes back, and is refused.
pub fn replay(bytes: &[u8]) -> Result<Entries, String> {
    let Some(mut rest) = bytes.strip_prefix(FIRST_LINE.as_bytes()) else {
        return Err(format!(
            "it does not begin with `{}`, so this release cannot read it",
            FIRST_LINE.trim()
        ));
    };
    let mut entries = Entries::new();
    while let Some((head, after)) = rest.split_first_chunk::<16>() {
        let damaged = || format!("it is damaged at byte {}", bytes.len() - rest.len());
        let length = [head[0], head[1], head[2], head[3]];
        if head[4..8] != XxHash3_64::oneshot(&length).to_le_bytes()[..4] {
            // After a power cut, the end of a file may read as zeros.
            return if after.iter().all(|&byte| byte == 0) { Ok(entries) } else { Err(damaged()) };
        }
        let Some((body, next)) = after.split_at_checked(u32::from_le_bytes(length) as usize) else {
            break;
        };
        match wire::decode::<(String, Entry)>(body) {
            Ok((key, entry)) if head[8..] == XxHash3_64::oneshot(body).to_le_bytes() => {
                entries.insert(key, entry)
            }
            _ if next.is_empty() => break,
            _ => return Err(damaged()),
        };
        rest = next;
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use reknit_protocol::Revision;

    use super::*;

    fn entry(number: u8) -> Entry {
        Entry { value: vec![number; 3], revision: Revision(number.into()) }
    }

    fn two_writes() -> (Vec<u8>, usize) {
        let first = [FIRST_LINE.as_bytes(), &record("k", &entry(1)).unwrap()].concat();
        ([&first[..], &record("k", &entry(2)).unwrap()].concat(), first.len())
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        let (bytes, first) = two_writes();
        assert_eq!(
            bytes[..first].escape_ascii().to_string(),
            r"reknit journal 1\n\x07\x00\x00\x00L\xc1(\x16\xbe\x87\x1e\xd5\x92,\x0e\xdb\x01k\x03\x01\x01\x01\x01"
        );
    }

    #[test]
    fn the_stored_journal_of_a_real_job_opens_whole() {
        let entries = replay(include_bytes!("../../../tests/fixtures/journal-1")).unwrap();
        let ledger = reknit_protocol::Ledger::decode(&entries["/reknit/job/ledger"].value).unwrap();
        let plan = ledger.plan().unwrap();
        let nodes: Vec<_> = plan.members.iter().map(|member| member.node.as_str()).collect();
        assert_eq!((plan.start.restarts, plan.start.max_restarts, nodes), (2, 9, vec!["a", "b"]));
    }

    #[test]
    fn a_last_write_that_was_cut_anywhere_is_dropped_and_the_rest_is_kept() {
        let (bytes, first) = two_writes();
        assert_eq!(replay(&bytes).unwrap()["k"], entry(2));
        for cut in first..bytes.len() {
            assert_eq!(replay(&bytes[..cut]).unwrap()["k"], entry(1));
            let zeroed = [&bytes[..cut], &vec![0; bytes.len() - cut]].concat();
            assert_eq!(replay(&zeroed).unwrap()["k"], entry(1));
        }
    }

    #[test]
    fn damage_to_an_answered_write_is_refused() {
        let (bytes, first) = two_writes();
        for at in 0..first {
            let mut damaged = bytes.clone();
            damaged[at] ^= 0x40;
            assert!(replay(&damaged).is_err(), "byte {at}");
        }
    }

    #[test]
    fn the_file_stays_small_however_often_a_key_is_written() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal");
        let (mut journal, mut entries) = Journal::open(&path).unwrap();
        for number in 0..40 {
            let entry = Entry { value: vec![number; 200_000], ..entry(number) };
            journal.append("k", &entry, &entries).unwrap();
            entries.insert("k".into(), entry);
        }
        assert!(path.metadata().unwrap().len() < 2 * SLACK);
        assert!(Journal::open(&path).is_err());
        drop(journal);
        assert!(Journal::open(&path).unwrap().1 == entries);
    }
}
