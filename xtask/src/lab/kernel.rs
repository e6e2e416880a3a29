//! The lab's own kernel: Debian's cloud kernel, unpacked into the cache and never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use chock_image::Architecture;
use tempfile::NamedTempFile;

use crate::apt::{self, Apt};
use crate::process::{Run, files_beneath, find_program};
use crate::workspace::made_once;

/// What it takes to reach the host's files and its serial port, where the kernel has them as modules.
const BOOT_MODULES: [&str; 3] = ["virtio_pci", "virtio_console", "virtiofs"];

#[derive(Clone, Copy, Default)]
pub enum Series {
    #[default]
    Linux6_12,
    Linux6_1,
}

impl Series {
    /// Its version, and the variable that names a package file to use for it.
    fn facts(self) -> (&'static str, &'static str) {
        match self {
            Self::Linux6_12 => ("6.12", "CHOCK_LAB_KERNEL_DEB"),
            Self::Linux6_1 => ("6.1", "CHOCK_LAB_OLD_KERNEL_DEB"),
        }
    }
}

pub struct Kernel {
    pub image: PathBuf,
    modules: PathBuf,
}

impl Kernel {
    /// The kernel in the cache, downloaded if need be.
    pub fn get(series: Series, architecture: Architecture) -> Result<Self> {
        let name = format!("lab-kernel-{}-{architecture}", series.facts().0);
        let home = made_once(&name, |staged| fetch(series, architecture, staged)).context("get the lab's kernel")?;
        Ok(Self { image: home.join("vmlinuz"), modules: home.join("modules") })
    }

    /// The files of these modules, each after those that it depends on. A name that has no file is built in.
    pub fn modules(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let mut order = Vec::new();
        names.iter().try_for_each(|name| self.add_module(name, &mut order))?;
        Ok(order)
    }

    /// For a kernel that cannot mount the host's tree by itself: an initramfs that does, and then runs `init`.
    pub fn initramfs(&self, init: &Path) -> Result<Option<NamedTempFile>> {
        if !self.modules.join("virtiofs.ko").exists() {
            return Ok(None);
        }
        let (tree, archive) = (tempfile::tempdir()?, NamedTempFile::new()?);
        let busybox = find_program("busybox").context("install busybox-static")?;
        fs::copy(&busybox, tree.path().join("busybox"))?;
        let mut script = String::from("#!/busybox sh\n");
        for (number, module) in self.modules(&BOOT_MODULES)?.iter().enumerate() {
            fs::copy(module, tree.path().join(format!("{number}.ko")))?;
            script += &format!("/busybox insmod /{number}.ko\n");
        }
        script += "/busybox mkdir /host\n/busybox mount -t virtiofs host /host\n";
        fs::write(
            tree.path().join("init"),
            format!("{script}exec /busybox switch_root /host '{}' \"$@\"\n", init.display()),
        )?;
        let mut pack = Command::new(&busybox);
        pack.args(["sh", "-ec", "chmod +x init; find . | cpio -o -H newc 2>/dev/null"]).current_dir(&tree);
        pack.stdout(archive.reopen()?).run().map(|()| Some(archive))
    }

    fn add_module(&self, name: &str, order: &mut Vec<PathBuf>) -> Result<()> {
        let path = self.modules.join(name.replace('-', "_")).with_extension("ko");
        if order.contains(&path) || !path.exists() {
            return Ok(());
        }
        let list = path.with_extension("depends");
        let dependencies = fs::read_to_string(&list).with_context(|| format!("read {}", list.display()))?;
        dependencies.split_terminator(',').try_for_each(|name| self.add_module(name, order))?;
        order.push(path);
        Ok(())
    }
}

fn fetch(series: Series, architecture: Architecture, staged: &Path) -> Result<()> {
    let (version, variable) = series.facts();
    let tree = tempfile::tempdir_in(staged)?;
    match std::env::var_os(variable) {
        Some(file) => apt::extract(file.as_ref(), tree.path())?,
        None => download(version, architecture, tree.path()).with_context(|| {
            format!("download it, or set {variable} to the package file of Debian's linux-image-{version}.*-cloud")
        })?,
    }
    fs::create_dir_all(staged.join("modules"))?;
    for file in files_beneath(tree.path())? {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("vmlinuz") {
            fs::rename(&file, staged.join("vmlinuz"))?;
        } else if let Some(module) = name.trim_end_matches(".xz").strip_suffix(".ko") {
            // Unpacked here, once, because the emulator is slow at it.
            if name.ends_with(".xz") {
                Command::new("xz").arg("--decompress").arg(&file).run()?;
            }
            let path = staged.join("modules").join(module.replace('-', "_")).with_extension("ko");
            fs::rename(file.with_file_name(format!("{module}.ko")), &path)?;
            fs::write(path.with_extension("depends"), dependencies(&fs::read(&path)?))?;
        }
    }
    Ok(())
}

/// The `depends` field of a module's `.modinfo` section: names with commas between.
fn dependencies(module: &[u8]) -> &[u8] {
    module.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"depends=")).unwrap_or_default()
}

fn download(version: &str, architecture: Architecture, tree: &Path) -> Result<()> {
    let apt = Apt::new(architecture)?;
    // Debian 12's names for Linux 6.12 and 6.1. In Debian 13 the second is 6.12.
    let metapackages = ["6.12-cloud", "cloud"].map(|kind| format!("linux-image-{kind}-{}", architecture.debian_name()));
    let package = metapackages.iter().find_map(|name| apt.dependency(name, &format!("linux-image-{version}.")));
    apt.unpack(&package.context("apt knows no such kernel")?, tree)
}
