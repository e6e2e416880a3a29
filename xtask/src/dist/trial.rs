//! Each way to install Chock, tried as a new user would.
//!
//! Each is used by an ordinary user with an empty home directory, in a mount namespace where the checkout and the build
//! directory are empty. The native driver runs on the host, and the microVM in the lab.
//!
//! | Command | Tries | In CI |
//! |---|---|---|
//! | `cargo xtask dist --check` | both packages, unpacked and not installed: each driver, one escape case, the man pages and bash's completions. The wheels and npm's tarballs, installed: the manual's examples | yes |
//! | `cargo xtask try-install` | `cargo install --git`: the whole native suite, then `chock image build` on a cache that has the kernel, and a guest | no |

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{PROGRAMS, Packages};
use crate::lab::Lab;
use crate::newcomer;
use crate::nobody;
use crate::process::Run;
use crate::workspace::Workspace;

const NATIVE: &str = r#"chock doctor >../doctor || { cat ../doctor; false; }
    chock run -- sh -c 'echo made >file'; test ! -e file
    chock apply; test "$(cat file)" = made"#;
const GUEST: &str = r#"test "$(chock run --driver microvm --memory 384m -- uname -r | cut -d. -f1,2)" = 6.12"#;
/// The whole suite has steps of its own.
const ONE_CASE: &str = "symlink/read";
const PACKAGED: &str = r#"grep -q 'guest image.*Linux 6.12' ../doctor; test ! -e ~/.cache/chock/images
    cd "$PREFIX/share"
    for page in chock chock-run chock-policy-import chock-escape; do man -M man $page | grep -q SYNOPSIS; done
    for name in chock chock-escape; do
        bash -ec ". bash-completion/completions/$name; complete -p $name" >/dev/null
        test -s fish/vendor_completions.d/$name.fish -a -s zsh/*/_$name
    done
    grep -q userns, chock/apparmor
    cd doc/chock
    grep -q 'Version 2' guest-kernel/COPYING; grep -q 'Linux 6.12' guest-kernel/SOURCE; grep -q '^landlock v' THIRD-PARTY"#;

fn in_the_lab(workspace: &Workspace, scripts: &[(&Path, &str)]) -> Result<()> {
    let programs = scripts.iter().map(|(prefix, script)| newcomer::program(workspace, prefix, script));
    let status = Lab::new(workspace).run(programs.collect::<Result<_>>()?)?;
    ensure!(status == 0, "the microvm driver failed for a new user (status {status})");
    Ok(())
}

pub fn packages(workspace: &Workspace, Packages { tarball, deb }: &Packages) -> Result<()> {
    let top = nobody::open_directory()?;
    let (unpacked, root) = (top.path().join("with a space"), top.path().join("root"));
    fs::create_dir(&unpacked)?;
    Command::new("tar")
        .args(["--extract", "--strip-components=1", "--file"])
        .arg(tarball)
        .current_dir(&unpacked)
        .run()?;
    Command::new("dpkg-deb").arg("--raw-extract").args([deb, &root]).run()?;
    maintainer_scripts(&root)?;
    let usr = root.join("usr");
    if workspace.is_foreign() {
        return in_the_lab(workspace, &[(&usr, NATIVE), (&unpacked, GUEST)]);
    }
    for prefix in [&unpacked, &usr] {
        eprintln!("--> {}", prefix.display());
        newcomer::run_on_the_host(workspace, prefix, &format!("{NATIVE}; chock-escape {ONE_CASE}; {PACKAGED}"))?;
    }
    super::clients::try_out(workspace, tarball.parent().unwrap_or(tarball))?;
    in_the_lab(workspace, &[(&usr, GUEST), (&unpacked, &format!("chock-escape --driver microvm {ONE_CASE}"))])
}

/// With `DPKG_ROOT`, the scripts touch nothing outside `root` and load nothing.
fn maintainer_scripts(root: &Path) -> Result<()> {
    let has_profile_after = |script: &str, action: &str| {
        Command::new(root.join("DEBIAN").join(script)).arg(action).env("DPKG_ROOT", root).run()?;
        anyhow::Ok(root.join("etc/apparmor.d/chock").is_symlink())
    };
    fs::create_dir_all(root.join("etc/apparmor.d/abi"))?;
    ensure!(!has_profile_after("postinst", "configure")?, "an AppArmor before 4.0 was given the profile");
    fs::write(root.join("etc/apparmor.d/abi/4.0"), "")?;
    ensure!(
        has_profile_after("postinst", "configure")? && has_profile_after("prerm", "upgrade")?,
        "there is no profile"
    );
    ensure!(!has_profile_after("prerm", "remove")?, "the profile was left behind");
    Ok(())
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Install a debug build, which is quicker to make
    #[arg(long)]
    debug: bool,
}

/// `cargo install --git`, of the last commit.
pub fn from_git(arguments: &Arguments) -> Result<u8> {
    let (workspace, top) = (Workspace::find()?, nobody::open_directory()?);
    let mut cargo = workspace.cargo();
    cargo.args(["install", "--locked", "--git", &format!("file://{}", workspace.root.display())]).args(PROGRAMS);
    cargo.args(arguments.debug.then_some("--debug"));
    cargo.arg("--root").arg(top.path()).arg("--target-dir").arg(&workspace.target_directory).current_dir(&top).run()?;
    let without_image = "grep -q 'chock image build' ../doctor";
    newcomer::run_on_the_host(&workspace, top.path(), &format!("{NATIVE}; {without_image}; chock-escape"))?;

    // The user's cache gets the developer's kernel, which `chock image build` then finds to be of the same source.
    crate::image::ensure(workspace.architecture)?.package(&top.path().join("built"))?;
    let source = std::env::var("CHOCK_KERNEL_SOURCE").unwrap_or(chock_image::DEBIAN_SOURCE.into());
    let seed = r#"mkdir ~/.cache; cp -a "$PREFIX/built/lib/chock" ~/.cache; rm ~/.cache/chock/images/current-*"#;
    ensure!(
        crate::image::ensure(workspace.architecture)?.is_built_from(source.as_ref()),
        "the cached image is not built from {source}"
    );
    let script =
        format!("{seed}; chock image build --source '{source}'; {GUEST}; chock-escape --driver microvm {ONE_CASE}");
    in_the_lab(&workspace, &[(top.path(), &script)]).map(|()| 0)
}
