//! The Unix socket at which runners find the agent.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use reknit_base::error::{Doing, Error};
use tokio::net::UnixListener;

/// A listening socket whose file is removed with it.
pub(super) struct Socket {
    pub(super) listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    pub(super) fn bind(path: &Path) -> Result<Self, Error> {
        let refuse = |problem: String| {
            Error::WrongCall(format!("cannot listen at {}: {problem}", path.display()))
        };
        // Two agents that start at once must not both take the other's socket for a stale one.
        let folder =
            path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let lock = File::open(folder)
            .map_err(|error| refuse(format!("{error}; create its folder first")))?;
        lock.lock().doing("lock the socket's folder")?;
        if let Ok(metadata) = std::fs::symlink_metadata(path) {
            if !metadata.file_type().is_socket() {
                return Err(refuse("a file is in the way; choose another path".into()));
            }
            if std::os::unix::net::UnixStream::connect(path).is_ok() {
                return Err(refuse(
                    "another agent listens there; stop it, or choose another path".into(),
                ));
            }
            std::fs::remove_file(path).doing("remove the socket of an agent that has died")?;
        }
        let listener = UnixListener::bind(path).map_err(|error| refuse(error.to_string()))?;
        Ok(Self { listener, path: path.to_owned() })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
