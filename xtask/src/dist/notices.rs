//! What the licences of the packaged kernel and crates ask a package to carry.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use chock_image::Image;
use serde::Deserialize;

use super::{PROGRAMS, copy};
use crate::process::Run;
use crate::workspace::Workspace;

const GPL: &str = "/usr/share/common-licenses/GPL-2";
const LGPL: &str = "/usr/share/common-licenses/LGPL-2.1";
const LICENCE_FILES: [&str; 4] = ["COPYING", "COPYRIGHT", "LICEN", "NOTICE"];

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Crate>,
}

#[derive(Deserialize)]
struct Crate {
    name: String,
    version: String,
    license: Option<String>,
    /// `None` for Chock's own.
    source: Option<String>,
    manifest_path: PathBuf,
}

pub fn write(workspace: &Workspace, image: &Image, documents: &Path) -> Result<()> {
    let kernel = documents.join("guest-kernel");
    copy(GPL, kernel.join("COPYING"))?;
    fs::write(kernel.join("kernel.config"), workspace.architecture.kernel_configuration())?;
    let notice = format!(
        "The guest image, lib/chock/images/*/vmlinux, is Linux {}, which its authors license under\n\
         version 2 of the GNU General Public License, with the system call exception. See COPYING.\n\n\
         Source:  {}\n\
         Kernel:  {}\n\n\
         The hashes are BLAKE3. Whoever distributes this package must offer that source with it. By default it is\n\
         Debian's linux-source-6.12. Chock does not patch it. It runs `make tinyconfig`, drops the ERRATUM lines,\n\
         appends kernel.config, runs `make olddefconfig vmlinux` and strips the debugging sections.\n\
         `chock image build --source PATH` does it again.\n",
        image.linux_version(),
        image.source(),
        image.id(),
    );
    fs::write(kernel.join("SOURCE"), notice)?;
    let c_library = documents.join("glibc");
    copy(LGPL, c_library.join("COPYING"))?;
    let version = std::process::Command::new("getconf").arg("GNU_LIBC_VERSION").read()?;
    let notice = format!(
        "The program chock is linked statically with {}, as Debian builds it. Its authors license it under version 2.1\n\
         or later of the GNU Lesser General Public License. See COPYING. Whoever distributes this package must offer that\n\
         source, and Chock's, from which `cargo build --release` links it with any other version of it.\n",
        version.trim()
    );
    fs::write(c_library.join("SOURCE"), notice)?;
    let copyright = "Chock is licensed under Apache-2.0: see LICENSE. Its BPF programs are also offered under MIT and GPL-2.0.\n\
        The crates in its programs are listed in THIRD-PARTY. The guest kernel is Linux, under GPL-2.0: see guest-kernel/.\n\
        The C library is glibc, under LGPL-2.1: see glibc/.\n";
    fs::write(documents.join("copyright"), copyright)?;
    Ok(fs::write(documents.join("THIRD-PARTY"), third_party(workspace)?)?)
}

/// Puts the kernel's source beside the packages, to be published with them.
pub fn offer_source(image: &Image, output: &Path) -> Result<()> {
    let source = std::env::var_os("CHOCK_KERNEL_SOURCE").map_or(chock_image::DEBIAN_SOURCE.into(), PathBuf::from);
    match source.file_name() {
        Some(name) if image.is_built_from(&source) => copy(&source, output.join(name))?,
        _ => eprintln!(
            "xtask: {} is not the tarball that the guest kernel was built from; publish its source with the packages",
            source.display()
        ),
    }
    Ok(())
}

/// Each crate that the programs are made from, then each licence text once.
fn third_party(workspace: &Workspace) -> Result<String> {
    let mut tree = workspace.cargo();
    tree.args([
        "tree",
        "--locked",
        "--edges",
        "normal",
        "--prefix",
        "none",
        "--target",
        &workspace.architecture.rust_target(),
    ]);
    let tree = tree.args(PROGRAMS.map(|name| format!("--package={name}"))).read()?;
    let used: BTreeSet<_> = tree.lines().map(|line| line.split(' ').take(2).collect::<Vec<_>>().join(" ")).collect();
    let metadata = workspace
        .cargo()
        .args([
            "metadata",
            "--locked",
            "--format-version=1",
            "--filter-platform",
            &workspace.architecture.rust_target(),
        ])
        .read()?;
    let Metadata { packages } = serde_json::from_str(&metadata).context("parse the output of `cargo metadata`")?;

    let (mut list, mut texts) = (String::new(), BTreeMap::<String, BTreeSet<String>>::new());
    for package in packages.iter().filter(|package| package.source.is_some()) {
        let name = format!("{} v{}", package.name, package.version);
        if !used.contains(&name) {
            continue;
        }
        list += &format!("{name}: {}\n", package.license.as_deref().unwrap_or("see below"));
        for file in fs::read_dir(package.manifest_path.parent().context("a crate has no directory")?)?.flatten() {
            let file_name = file.file_name().to_string_lossy().to_uppercase();
            if LICENCE_FILES.iter().any(|start| file_name.starts_with(start)) && file.path().is_file() {
                texts.entry(String::from_utf8_lossy(&fs::read(file.path())?).into()).or_default().insert(name.clone());
            }
        }
    }
    let section =
        |(text, names): (String, BTreeSet<String>)| format!("\n==== {}\n\n{text}", Vec::from_iter(names).join(", "));
    Ok(list + &texts.into_iter().map(section).collect::<String>())
}
