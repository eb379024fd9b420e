//! The user's own secret, for jobs that are given none.

use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use reknit_base::error::Error;
use reknit_config::Secret;

pub(super) fn read_or_make(path: Option<&Path>) -> Result<Secret, Error> {
    let refuse = |problem| {
        let advice = "give every node the same --secret-file, or give --insecure";
        Error::WrongCall(format!("a job of several nodes needs a secret, and {problem}; {advice}"))
    };
    let path = path.ok_or_else(|| refuse("HOME is not set".into()))?;
    if !path.exists() {
        make(path)
            .map_err(|error| refuse(format!("{} cannot be made: {error}", path.display())))?;
    }
    Secret::read(path).map_err(|problem| Error::WrongCall(format!("{}: {problem}", path.display())))
}

pub fn new_secret() -> String {
    format!("{}{}", uuid::Uuid::new_v4().simple(), uuid::Uuid::new_v4().simple())
}

/// The file gets its name only when it is whole, and only if no other node was first.
fn make(path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{}", new_secret())?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_make_it_at_once_all_get_the_same() {
        let home = tempfile::tempdir().unwrap();
        for round in 0..10 {
            let (path, gate) =
                (home.path().join(format!("{round}/secret")), std::sync::Barrier::new(8));
            let node = || {
                gate.wait();
                read_or_make(Some(&path)).unwrap()
            };
            let secrets = std::thread::scope(|scope| {
                [(); 8].map(|()| scope.spawn(node)).map(|thread| thread.join().unwrap())
            });
            assert!(secrets.iter().all(|secret| *secret == secrets[0]));
            assert_eq!(std::fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
        }
    }
}
