//! The job's secret and other credentials, and the files that hold them.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::sys::statvfs::FsFlags;

use crate::layers::Layers;
use crate::{Error, text, values};

pub const SECRET_VARIABLE: &str = "REKNIT_SECRET";
/// Whoever hears a handshake can try secrets against it at leisure.
const MIN_SECRET: usize = 16;
/// The most bytes in a file of credentials or certificates.
const MAX_FILE: u64 = 1 << 20;

/// Text that no log may show.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl Secret {
    pub fn new(text: &str) -> Result<Self, String> {
        let advice = "make one with `openssl rand -hex 32`";
        let secret = Some(Self(text.trim().to_owned())).filter(|it| it.0.len() >= MIN_SECRET);
        secret.ok_or_else(|| format!("a secret has at least {MIN_SECRET} characters; {advice}"))
    }

    pub fn read(path: &Path) -> Result<Self, String> {
        Self::new(&read_private(path)?)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobSecret {
    /// With its file, unless it comes from the environment.
    Given(Secret, Option<PathBuf>),
    /// The user's own file, which is made on first use. None where the user has no home.
    Usual(Option<PathBuf>),
    Insecure,
}

impl Default for JobSecret {
    fn default() -> Self {
        Self::Usual(None)
    }
}

impl JobSecret {
    pub(crate) fn load(layers: &Layers<'_>) -> Result<Self, Error> {
        let of_variable = |text: String| {
            Secret::new(&text).map_err(|problem| Error { place: SECRET_VARIABLE.into(), problem })
        };
        let given = match layers.get("secret-file", |path| Secret::read(Path::new(path)))? {
            None => layers.variable(SECRET_VARIABLE).map(of_variable).transpose()?,
            secret => secret,
        };
        let under = |variable, rest| Some(PathBuf::from(layers.variable(variable)?).join(rest));
        match (given, layers.switch("insecure")?) {
            (Some(_), true) => {
                Err(layers.refuse("insecure", "a secret is given too; leave one of the two out"))
            }
            (Some(secret), false) => Ok(Self::Given(secret, layers.path("secret-file"))),
            (None, true) => Ok(Self::Insecure),
            (None, false) => Ok(Self::Usual(
                under("XDG_CONFIG_HOME", "reknit/secret")
                    .or_else(|| under("HOME", ".config/reknit/secret")),
            )),
        }
    }
}

/// Whether tensors go through TLS. None means that they do if they leave the machine.
pub(crate) fn encrypts_data(layers: &Layers<'_>) -> Result<Option<bool>, Error> {
    match (layers.get("encrypt-data", values::switch)?, layers.switch("no-encrypt-data")?) {
        (Some(true), true) => {
            Err(layers.refuse("no-encrypt-data", "it excludes --encrypt-data; give one of the two"))
        }
        (Some(true), _) if layers.switch("insecure")? => {
            Err(layers.refuse("encrypt-data", "it needs a secret; leave --insecure out"))
        }
        (_, true) => Ok(Some(false)),
        (given, false) => Ok(given),
    }
}

/// With no user, the secret is a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    pub user: Option<String>,
    pub secret: Secret,
}

pub(crate) fn credentials(path: &str) -> Result<Credentials, String> {
    let text = read_private(Path::new(path))?;
    if text.is_empty() || text.contains(char::is_control) {
        return Err(format!("{path} must hold one line, such as USER:PASSWORD"));
    }
    let (user, secret) =
        text.split_once(':').map_or((None, &*text), |(user, rest)| (Some(user.into()), rest));
    Ok(Credentials { user, secret: Secret(secret.to_owned()) })
}

/// The paths of a client's certificates, which may be rotated while a job runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsFiles {
    pub ca: Option<String>,
    pub cert: Option<String>,
    pub key: Option<String>,
}

/// What those files hold, as PEM.
#[derive(Debug, PartialEq, Eq)]
pub struct TlsTexts {
    pub ca: Option<String>,
    /// The certificate, and then its key.
    pub identity: Option<Secret>,
}

impl TlsFiles {
    pub fn read(&self) -> Result<TlsTexts, String> {
        let read = |path: &Option<String>| path.as_deref().map(pem).transpose();
        let key = read(&self.key)?.unwrap_or_default();
        let identity = read(&self.cert)?.map(|cert| Secret(format!("{cert}\n{key}\n")));
        Ok(TlsTexts { ca: read(&self.ca)?, identity })
    }
}

pub(crate) fn pem(path: &str) -> Result<String, String> {
    let text = read(Path::new(path))?;
    if text.contains("PRIVATE KEY-----") {
        check_private(Path::new(path))?;
    }
    text.contains("-----BEGIN").then_some(text).ok_or_else(|| format!("{path} is not in PEM form"))
}

fn read(path: &Path) -> Result<String, String> {
    let text =
        text::read(path, MAX_FILE).map_err(|problem| format!("{} {problem}", path.display()));
    Ok(text?.trim().replace("\r\n", "\n"))
}

fn read_private(path: &Path) -> Result<String, String> {
    let text = read(path)?;
    check_private(path).map(|()| text)
}

/// Root, or another owner, may have chosen a group for the job's user to read it through.
fn check_private(path: &Path) -> Result<(), String> {
    let Some(file) = path.metadata().ok().filter(|file| file.is_file()) else { return Ok(()) };
    let is_roots_choice = file.uid() == 0 && file.gid() != 0;
    let is_own = file.uid() == nix::unistd::geteuid().as_raw() && !is_roots_choice;
    let (others, chmod) = if is_own { (0o066, "600") } else { (0o006, "o-rw") };
    if file.mode() & others == 0 || is_mounted_secret(path) {
        return Ok(());
    }
    Err(format!("other users have access to it; run `chmod {chmod} {0}`", path.display()))
}

/// Kubernetes mounts a Secret for one pod alone, with mode 644. The file then lies in a folder whose
/// name begins with two dots, or with `subPath` on a tmpfs that is read-only.
fn is_mounted_secret(path: &Path) -> bool {
    let is_projected = path
        .canonicalize()
        .is_ok_and(|real| real.iter().any(|name| name.as_encoded_bytes().starts_with(b"..")));
    is_projected
        || statfs(path).is_ok_and(|mount| {
            mount.filesystem_type() == TMPFS_MAGIC && mount.flags().contains(FsFlags::ST_RDONLY)
        })
}
