//! Which GPU or InfiniBand adapter a health issue is about, by the file that a worker opens to use it.

use std::path::Path;

const GPU: &str = "nvidia";
const ADAPTER: &str = "uverbs";
/// NVIDIA's driver has a folder there for each GPU, named for its PCI address.
pub(super) const DRIVER: &str = "/proc/driver/nvidia/gpus";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    kind: &'static str,
    /// None where it may be any of its kind.
    number: Option<u32>,
}

fn entries(folder: &Path) -> impl Iterator<Item = std::fs::DirEntry> {
    std::fs::read_dir(folder).into_iter().flatten().flatten()
}

impl Device {
    pub(super) fn gpu(minor: Option<u32>) -> Self {
        Self { kind: GPU, number: minor }
    }

    /// The GPU whose PCI address a line of the kernel's log has.
    pub(super) fn gpu_in(line: &str, driver: &Path) -> Self {
        let line = line.to_lowercase();
        let minor = |gpu: std::fs::DirEntry| {
            let name = gpu.file_name().into_string().ok()?;
            // An Xid leaves the function out, as in `0000:3b:00`.
            name.split('.').next().filter(|address| line.contains(address))?;
            let facts = std::fs::read_to_string(gpu.path().join("information")).ok()?;
            facts.lines().find_map(|fact| fact.strip_prefix("Device Minor:")?.trim().parse().ok())
        };
        Self::gpu(entries(driver).find_map(minor))
    }

    /// `name` is as in `mlx5_0`.
    pub(super) fn adapter(name: &str, sysfs: &Path) -> Self {
        let number = |verbs: std::fs::DirEntry| {
            let of = std::fs::read_to_string(verbs.path().join("ibdev")).ok();
            of.filter(|of| of.trim() == name)?;
            verbs.file_name().to_str()?.strip_prefix(ADAPTER)?.parse().ok()
        };
        let number = entries(&sysfs.join("class/infiniband_verbs")).find_map(number);
        Self { kind: ADAPTER, number }
    }

    pub fn is_file_name(name: &str) -> bool {
        [GPU, ADAPTER].into_iter().any(|kind| Self { kind, number: None }.may_be(name))
    }

    pub(super) fn may_be(self, file_name: &str) -> bool {
        let number = file_name.strip_prefix(self.kind).and_then(|rest| rest.parse::<u8>().ok());
        number.is_some_and(|number| self.number.is_none_or(|own| own == u32::from(number)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_xid_is_about_the_gpu_with_its_address_or_else_about_any() {
        let driver = tempfile::tempdir().unwrap();
        for (address, minor) in [("0000:3b:00.0", 2), ("0000:af:00.0", 5)] {
            std::fs::create_dir(driver.path().join(address)).unwrap();
            let facts =
                format!("Model: \t\t A GPU\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n");
            std::fs::write(driver.path().join(address).join("information"), facts).unwrap();
        }
        let files = |line| {
            let gpu = Device::gpu_in(line, driver.path());
            ["nvidia2", "nvidia5", "nvidiactl", "uverbs5"].map(|name| gpu.may_be(name))
        };
        assert_eq!(files("NVRM: Xid (PCI:0000:AF:00): 79"), [false, true, false, false]);
        assert_eq!(files("NVRM: Xid (PCI:0000:01:00): 79"), [true, true, false, false]);
    }
}
