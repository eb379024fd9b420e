//! The folder for what must outlast a crash or a reboot.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::error::Error;

pub fn folder(state_dir: Option<&Path>) -> Result<PathBuf, Error> {
    let refuse = |problem| {
        Error::WrongCall(format!("{problem}; give --state-dir a folder that outlasts a reboot"))
    };
    let folder = state_dir.ok_or_else(|| refuse("HOME is not set".into()))?;
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.and_then(|()| std::path::absolute(folder))
        .map_err(|error| refuse(format!("cannot create {}: {error}", folder.display())))
}

/// Gives a file its new contents on disk, whole or not at all.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<File> {
    let draft = path.with_added_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    std::fs::rename(&draft, path)?;
    File::open(path.parent().unwrap_or(Path::new(".")))?.sync_all()?;
    Ok(file)
}
