//! A real Debian image, and a repository of packages for it, made from this machine's own package sources.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::packages::{self, Purpose};
use crate::process::Run;
use crate::workspace::{Workspace, made_once};

const RECIPE: &str = r#"mkdir packages
    mmdebstrap --quiet --variant=apt --include=adduser,procps,python3-minimal \
        --customize-hook='chroot "$1" apt-get -qqyd install --no-install-recommends gcc libc6-dev python3-pip python3-wheel' \
        --customize-hook='sync-out /var/cache/apt/archives packages' bookworm root.tar
    umoci init --layout image; umoci new --image image:12; umoci raw add-layer --image image:12 root.tar; rm root.tar
    cd packages; rm -rf partial lock; dpkg-scanpackages . >Packages"#;

/// A directory that every user can read, with the OCI layout `image` and the repository `packages`.
pub fn copy() -> Result<tempfile::TempDir> {
    let copy = crate::nobody::open_directory()?;
    Command::new("cp").arg("-RT").args([&cached()?, copy.path()]).run()?;
    Command::new("chmod").args(["-R", "a+rX"]).arg(copy.path()).run().map(|()| copy)
}

fn cached() -> Result<PathBuf> {
    made_once("debian-12", |draft| {
        packages::ensure(&[Purpose::Debian])?;
        Command::new("sh").args(["-ec", RECIPE]).current_dir(draft).run()
    })
}

pub fn check(workspace: &Workspace) -> Result<()> {
    let (debian, mut cargo) = (copy()?, workspace.cargo());
    cargo.args(["test", "--release", "--workspace", "--test=images", "--", "debian::"]);
    cargo.env("CHOCK_TEST_DEBIAN", debian.path()).envs(crate::test::strictly("host")).run()
}
