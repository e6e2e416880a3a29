//! The packages: one tree of files, as a tarball, as a .deb, and with each client.

mod clients;
mod notices;
pub mod trial;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use chock_image::Image;

use crate::packages::{self, Purpose};
use crate::process::{Run, files_beneath};
use crate::workspace::Workspace;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAMS: [&str; 2] = ["chock", "chock-escape"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: crate::cross::Target,
    /// Then unpack each package, and use it as a new user would
    #[arg(long)]
    check: bool,
}

pub struct Packages {
    tarball: PathBuf,
    deb: PathBuf,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let workspace = Workspace::for_architecture(arguments.target.arch)?;
    let packages = build(&workspace)?;
    println!("{}\n{}", packages.tarball.display(), packages.deb.display());
    if arguments.check {
        trial::packages(&workspace, &packages)?;
    }
    Ok(0)
}

pub fn build(workspace: &Workspace) -> Result<Packages> {
    packages::ensure(&[Purpose::Dist])?;
    workspace.build_programs()?;
    let image = crate::image::ensure(workspace.architecture)?;
    let output = workspace.target_directory.join("dist");
    if output.exists() {
        fs::remove_dir_all(&output)?;
    }
    fs::create_dir_all(&output)?;
    let work = tempfile::tempdir_in(&output)?;
    let name = format!("chock-{VERSION}-{}-linux", workspace.architecture);
    let prefix = work.path().join(&name);
    fill(workspace, &image, &prefix)?;
    clients::pack(workspace, &prefix, &output)?;
    notices::offer_source(&image, &output)?;

    let (tarball, deb) = (
        output.join(format!("{name}.tar.gz")),
        output.join(format!("chock_{VERSION}_{}.deb", workspace.architecture.debian_name())),
    );
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0", "--numeric-owner", "--file"]);
    tar.arg(&tarball).arg(&name).current_dir(&work).run()?;
    pack_deb(workspace, &prefix, &work.path().join("deb"), &deb)?;
    Ok(Packages { tarball, deb })
}

fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    let (from, to) = (from.as_ref(), to.as_ref());
    if let Some(directory) = to.parent() {
        fs::create_dir_all(directory)?;
    }
    fs::copy(from, to).map(drop).with_context(|| format!("copy {}", from.display()))
}

/// Whatever the umask of whoever builds it.
fn open_to_all(tree: &Path) -> Result<()> {
    Command::new("chmod").args(["--recursive", "u=rwX,go=rX"]).arg(tree).run()
}

fn fill(workspace: &Workspace, image: &Image, prefix: &Path) -> Result<()> {
    let (root, share) = (&workspace.root, prefix.join("share"));
    let host = Workspace::find()?;
    host.build_programs()?;
    for name in PROGRAMS {
        copy(workspace.release_directory().join(name), prefix.join("bin").join(name))?;
        Command::new(host.release_directory().join(name)).arg("write-manuals").arg(&share).run()?;
    }
    image.package(prefix)?;
    copy(root.join("packaging/apparmor"), share.join("chock/apparmor"))?;
    let documents = share.join("doc/chock");
    let pages = ["README.md", "SECURITY.md", "CONTRIBUTING.md", "LICENSE"].map(|name| root.join(name));
    for page in files_beneath(&root.join("docs"))?.into_iter().chain(pages) {
        copy(&page, documents.join(page.strip_prefix(root)?))?;
    }
    notices::write(workspace, image, &documents)?;
    open_to_all(prefix)
}

/// The newest version of glibc's symbols that the programs use.
fn needed_glibc(workspace: &Workspace, prefix: &Path) -> Result<String> {
    let headers = Command::new(workspace.architecture.tool_prefix() + "objdump")
        .arg("--private-headers")
        .args(files_beneath(&prefix.join("bin"))?)
        .read()?;
    let minor = |word: &str| word.strip_prefix("GLIBC_2.")?.split('.').next()?.parse::<u32>().ok();
    Ok(format!("2.{}", headers.split_whitespace().filter_map(minor).max().context("the programs do not use glibc")?))
}

/// Uses up the tree at `prefix`.
fn pack_deb(workspace: &Workspace, prefix: &Path, root: &Path, deb: &Path) -> Result<()> {
    let (usr, control) = (root.join("usr"), root.join("DEBIAN"));
    fs::create_dir_all(&control)?;
    fs::rename(prefix, &usr)?;
    // Where Debian's zsh and Debian's policy look.
    fs::rename(usr.join("share/zsh/site-functions"), usr.join("share/zsh/vendor-completions"))?;
    Command::new("gzip").args(["--best", "--no-name", "--recursive"]).arg(usr.join("share/man")).run()?;
    for script in ["postinst", "prerm"] {
        copy(workspace.root.join("packaging").join(script), control.join(script))?;
    }
    let bytes: u64 = files_beneath(&usr)?.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum();
    let fields = [
        "Package: chock".into(),
        format!("Version: {VERSION}"),
        format!("Architecture: {}", workspace.architecture.debian_name()),
        "Maintainer: The Chock project".into(),
        "Section: devel".into(),
        "Priority: optional".into(),
        format!("Installed-Size: {}", bytes.div_ceil(1024)),
        format!("Depends: libc6 (>= {}), libgcc-s1", needed_glibc(workspace, &usr)?),
        "Recommends: git, uidmap".into(),
        "Description: sandbox for coding agents' tool calls".into(),
        " Runs a command on a throwaway copy of a project, on the host's kernel or in a".into(),
        " KVM guest, and records what it touched. Comes with its escape suite.\n".into(),
    ];
    fs::write(control.join("control"), fields.join("\n"))?;
    open_to_all(root)?;
    let mut dpkg = Command::new("dpkg-deb");
    dpkg.args(["--root-owner-group", "-Zgzip", "-z6", "--build"]).args([root, deb]).stdout(std::io::stderr()).run()
}
