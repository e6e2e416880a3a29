//! Another system's programs and settings, which the lab shows in place of the host's.

use std::path::PathBuf;

use anyhow::Result;
use chock_image::Architecture;

use crate::packages::{self, Purpose};
use crate::process::{Run, as_root};
use crate::workspace::made_once;

/// What is taken from it. `/bin` and `/lib` are links into `/usr` on the host as well.
pub const DIRECTORIES: [&str; 3] = ["usr", "etc", "var/lib"];
pub const PATH: [&str; 2] = ["/usr/sbin", "/usr/bin"];
/// For another architecture: the release whose C library the programs are built with.
pub const FOREIGN_RELEASE: &str = "bookworm";

const PACKAGES: &str = "base-files,base-passwd,bash,busybox-static,ca-certificates,coreutils,curl,dash,diffutils,direnv,\
    e2fsprogs,findutils,gcc,git,git-lfs,grep,gzip,iproute2,libc-bin,libc6-dev,make,mawk,mount,nodejs,openssl,perl,\
    pre-commit,procps,python3,sed,strace,tar,uidmap,util-linux";

/// The packages' own scripts cannot run on the host, so this does the little of their work that the tests need.
const FINISH_FOREIGN: &str = r#"for merged in bin sbin lib; do cp -an $merged/. usr/$merged; rm -r $merged; done
    cp usr/share/base-passwd/passwd.master etc/passwd; cp usr/share/base-passwd/group.master etc/group
    cp usr/share/libc-bin/nsswitch.conf etc; echo '127.0.0.1 localhost' >etc/hosts
    ln -s mawk usr/bin/awk; ln -s gcc usr/bin/cc
    cat usr/share/ca-certificates/mozilla/* >etc/ssl/certs/ca-certificates.crt
    python3 -m compileall -qq -s . -p / usr/lib/python3*"#;

/// The tree of a Debian release, made once for each machine.
pub fn get(release: &str, architecture: Architecture) -> Result<PathBuf> {
    let made = made_once(&format!("userland-{release}-{architecture}"), |draft| {
        packages::ensure(&[Purpose::Userland])?;
        eprintln!("xtask: fetching Debian {release} for {architecture}, for the lab");
        let (root, mut debian) = (draft.join("root"), as_root("mmdebstrap"));
        debian.args(["--quiet", "--include", PACKAGES, "--architectures", architecture.debian_name()]);
        if architecture == Architecture::NATIVE {
            return debian.args(["--variant=apt", "--include=systemd,dbus,libpam-systemd", release]).arg(root).run();
        }
        debian.args(["--variant=extract", release]).arg(&root).run()?;
        as_root("sh").args(["-ec", FINISH_FOREIGN]).current_dir(root).run()
    })?;
    Ok(made.join("root"))
}
