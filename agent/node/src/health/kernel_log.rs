//! Follows the kernel's log from now on, for Xid codes and hardware errors.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use reknit_base::error::Error;
use reknit_config::KernelLog;
use reknit_protocol::{HealthIssue, Need, Source};

use super::device::DRIVER;
use super::{Device, Shift, xid};

const USUAL: &str = "/dev/kmsg";
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The device gives a whole record or none. The rest of a longer line in a file is dropped.
const MAX_LINE: usize = 8192;
const MAX_READS_IN_A_LOOK: usize = 4096;
const HARDWARE_ERRORS: [&str; 3] =
    ["[Hardware Error]: Machine check", "Uncorrected hardware memory error", "I/O error, dev "];

pub(super) struct Log {
    path: PathBuf,
    file: File,
    line: Vec<u8>,
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)
}

impl Log {
    /// The usual one may be absent, as in most containers. One that was named may not.
    pub(super) fn open(choice: &KernelLog) -> Result<Result<Self, String>, Error> {
        let at_its_end = |path: &Path| {
            let mut file = open(path)?;
            if file.metadata()?.is_dir() {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            // A pipe has no end to seek.
            let _ = file.seek(SeekFrom::End(0));
            Ok(Self { path: path.to_owned(), file, line: Vec::new() })
        };
        match choice {
            KernelLog::Off => Ok(Err("--kernel-log is off".into())),
            KernelLog::Usual => Ok(at_its_end(Path::new(USUAL))
                .map_err(|error: io::Error| format!("cannot read {USUAL}: {error}"))),
            KernelLog::File(path) => at_its_end(path).map(Ok).map_err(|error| {
                Error::WrongCall(format!(
                    "--kernel-log: cannot read {}: {error}; give a file that exists, or off",
                    path.display()
                ))
            }),
        }
    }

    pub(super) fn watch(mut self, shift: &mut Shift) -> Result<(), String> {
        shift.repeat(LOOK_EVERY, |chart| {
            self.read(|health_issue| {
                // Only what is about a GPU needs more than a look.
                let gpu = Device::gpu_in(&health_issue.message, Path::new(DRIVER));
                chart.happen(health_issue, Some(gpu));
            })
        })
    }

    fn read(&mut self, mut found: impl FnMut(HealthIssue)) {
        let mut buffer = [0; MAX_LINE];
        for _ in 0..MAX_READS_IN_A_LOOK {
            let length = match self.file.read(&mut buffer) {
                Ok(0) if self.reopen() => continue,
                Ok(length @ 1..) => length,
                // The kernel has overwritten records before they were read.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => continue,
                _ => return,
            };
            for piece in buffer[..length].split_inclusive(|&byte| byte == b'\n') {
                self.line.extend(piece.iter().take(MAX_LINE - self.line.len()));
                if piece.ends_with(b"\n") {
                    judge(&String::from_utf8_lossy(&self.line)).into_iter().for_each(&mut found);
                    self.line.clear();
                }
            }
        }
    }

    /// Starts over if the file was rotated or emptied.
    fn reopen(&mut self) -> bool {
        let (Ok(named), Ok(held)) = (self.path.metadata(), self.file.metadata()) else {
            return false;
        };
        let has_shrunk = self.file.stream_position().is_ok_and(|position| position > named.len());
        let is_new = named.is_file() && (named.ino() != held.ino() || has_shrunk);
        is_new && open(&self.path).map(|file| (self.file, self.line) = (file, Vec::new())).is_ok()
    }
}

/// A line without what /dev/kmsg, syslog or dmesg has put before it. None if a process has written it.
fn message(mut line: &str) -> Option<&str> {
    let priority = line.split_once(',').and_then(|(number, _)| number.parse::<u32>().ok());
    if let Some((priority, (_, rest))) = priority.zip(line.split_once(';')) {
        // The facility is in the higher bits, and only the kernel's own is 0.
        line = Some(rest).filter(|_| priority < 8)?;
    } else if let Some((_, rest)) = line.split_once(": ").filter(|it| it.0.ends_with(" kernel")) {
        line = rest;
    }
    while let Some((_, rest)) = line.strip_prefix('[').and_then(|stamped| stamped.split_once(']')) {
        line = rest.trim_start();
    }
    Some(line)
}

pub fn judge(line: &str) -> Option<HealthIssue> {
    let of_the_driver = message(line)?.strip_prefix("NVRM: ");
    let number = |text: &str| {
        text.trim_start_matches([' ', '\''])
            .split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    };
    if let Some(rest) = of_the_driver.and_then(|said| said.strip_prefix("Xid")) {
        let (device, rest) = rest.split_once("):")?;
        let pid = rest.split_once("pid=").and_then(|(_, digits)| number(digits));
        let said = rest.split_once(',').map_or("", |(_, said)| said.trim());
        let detail = format!("GPU {}, {said}", device.trim_start_matches([' ', '(']));
        return xid::health_issue(
            Source::KernelLog,
            number(rest)?,
            pid,
            detail.trim_end_matches([',', ' ']),
        );
    }
    let from = |sign: &str| line.find(sign).map(|at| line[at..].replace("\\x0a", " "));
    if let Some(said) =
        of_the_driver.and(from("NVRM:")).filter(|said| said.contains("fallen off the bus"))
    {
        let message = format!("a GPU has fallen off the bus, which needs a reboot: {said}");
        return Some(HealthIssue::new(Source::KernelLog, Need::Reboot, &message));
    }
    let said = HARDWARE_ERRORS.into_iter().find_map(from)?;
    Some(HealthIssue::new(Source::KernelLog, Need::Look, &format!("the kernel says: {said}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(line: &str) -> Option<(Need, Option<u32>, Option<u32>)> {
        judge(line).map(|health_issue| (health_issue.need, health_issue.xid, health_issue.pid))
    }

    #[test]
    fn each_code_needs_what_nvidia_says() {
        let table: [(&[u32], _); 5] = [
            (&[8, 11, 13, 31, 32, 68, 69, 94, 135], Some(Need::NewProcess)),
            (&[46, 48, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 158], Some(Need::Reset)),
            (&[79], Some(Need::Reboot)),
            (&[74, 144, 149, 150, 154, 999], Some(Need::Look)),
            (&[38, 43, 63, 92, 121, 137], None),
        ];
        for (code, need) in
            table.iter().flat_map(|(codes, need)| codes.iter().map(move |&code| (code, *need)))
        {
            let line = format!(
                "4,1021,77,-;NVRM: Xid (PCI:0000:3b:00): {code}, pid=42, name=python, Ch 08"
            );
            assert_eq!(judged(&line), need.map(|need| (need, Some(code), Some(42))));
        }
    }

    #[test]
    fn xid_154_needs_the_action_that_it_changes_to() {
        for (change, need) in [
            ("0x0 (None) to 0x1 (GPU Reset Required)", Need::Reset),
            ("0x1 (GPU Reset Required) to 0x2 (Node Reboot Required)", Need::Reboot),
            ("0x1 (GPU Reset Required) to 0x0 (None)", Need::Look),
        ] {
            let line = format!("NVRM: Xid (PCI:0): 154, GPU recovery action changed from {change}");
            assert_eq!(judged(&line), Some((need, Some(154), None)));
        }
    }

    #[test]
    fn lines_are_read_as_any_logger_writes_them() {
        let unknown = "Dec 26 07:00:01 gpu-07 kernel: [12.5] NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>\r\n";
        assert_eq!(judged(unknown), Some((Need::Reboot, Some(79), None)));
        assert_eq!(
            judged("NVRM: Xid (0000:03:00): 13, 0003 00000000"),
            Some((Need::NewProcess, Some(13), None))
        );
        let no_xid = r"4,9,9,-;NVRM: The NVIDIA GPU 0000:b3:00.0\x0aNVRM: (PCI ID: 10de:26b5) has\x0aNVRM: fallen off the bus";
        assert_eq!(judged(no_xid), Some((Need::Reboot, None, None)));
        assert_eq!(
            judged("mce: [Hardware Error]: Machine check events logged"),
            Some((Need::Look, None, None))
        );
        for harmless in
            ["NVRM: loading NVIDIA UNIX x86_64 Kernel Module", "r8169: XID 541", "NVRM: Xid (", ""]
        {
            assert_eq!(judged(harmless), None);
        }
    }

    #[test]
    fn a_line_that_only_quotes_an_xid_is_none() {
        let xid = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.";
        for (before, counts) in [
            ("[Tue Dec 29 07:00:01 2026] ", true),
            ("2026-12-29T07:00:01+00:00 gpu-07 kernel: ", true),
            ("5,77,9,-;audit: type=1300 comm=\"grep\" a1=", false),
            ("12,77,9,-;", false),
            ("[12.5] traps: ", false),
            ("Dec 26 07:00:01 gpu-07 sudo: COMMAND=/usr/bin/logger kernel: ", false),
        ] {
            assert_eq!(judged(&format!("{before}{xid}")).is_some(), counts, "{before}");
        }
    }

    #[test]
    fn only_new_lines_count_and_a_rotated_or_emptied_file_is_followed() {
        let (dir, line) =
            (tempfile::tempdir().unwrap(), |code| format!("NVRM: Xid (PCI:0): {code}, x\n"));
        let path = dir.path().join("kern.log");
        std::fs::write(&path, line(79).repeat(2)).unwrap();
        let mut log = Log::open(&KernelLog::File(path.clone())).unwrap().unwrap();
        let mut codes = Vec::new();
        log.read(|health_issue| codes.extend(health_issue.xid));
        std::fs::write(&path, line(13)).unwrap();
        log.read(|health_issue| codes.extend(health_issue.xid));
        std::fs::rename(&path, dir.path().join("kern.log.1")).unwrap();
        std::fs::write(&path, "x".repeat(100_000) + "\n" + &line(48)).unwrap();
        log.read(|health_issue| codes.extend(health_issue.xid));
        assert_eq!(codes, [13, 48]);
    }
}
