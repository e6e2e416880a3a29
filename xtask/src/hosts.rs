//! The native driver on other kernels, settings and userlands, as an ordinary user. Each setting is made only in the lab.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::lab::{Lab, Series};
use crate::process::Run;
use crate::workspace::Workspace;
use crate::{newcomer, nobody};

struct Host {
    name: &'static str,
    series: Series,
    boot_arguments: &'static str,
    /// What a refusal must say, and what `chock doctor` must advise. `None` if the suite must hold.
    refusal: Option<[&'static str; 2]>,
    /// A Debian release in place of the host's system.
    userland: Option<&'static str>,
    /// Whether systemd is booted first, and gives the user a cgroup.
    has_systemd: bool,
}

const PLAIN: Host =
    Host { name: "", series: Series::Linux6_12, boot_arguments: "", refusal: None, userland: None, has_systemd: false };

/// BLAKE3's C implementation, which comes with its crate, must give the published hash of no input.
const REAL_BUILD: &str = r#"cp "$PREFIX"/blake3/* .; git init -q
    chock run -- sh -ec 'cc -O1 -o example example.c blake3.c blake3_dispatch.c blake3_portable.c \
        -DBLAKE3_NO_SSE2 -DBLAKE3_NO_SSE41 -DBLAKE3_NO_AVX2 -DBLAKE3_NO_AVX512 -DBLAKE3_USE_NEON=0; ./example </dev/null >hash'
    chock verify; chock apply; grep ^af1349b9f5f9a1a6a0404dea36dcc949 hash"#;

/// A share of the processor takes a cgroup, so it is refused until systemd gives one.
const DELEGATION: &str = r#"export XDG_RUNTIME_DIR=/run/user/$(id -u)
    if chock run --cpus 0.5 -- true; then exit 1; fi
    scope='systemd-run --user --scope -p Delegate=yes'
    $scope chock run --cpus 0.5 --memory 64M -- sh -c 'tail /dev/zero' && ended=0 || ended=$?
    test $ended = 137; chock log --json | grep -q '"cgroup v2"'"#;

/// Boots systemd as a container engine would, has it run the arguments once the user's manager is up, and ends with them.
const UNDER_SYSTEMD: &str = r#"mkdir -p /run/systemd/system /sys/fs/cgroup/machine
    printf '%s\0' "$@" >/run/words; env | grep ^CHOCK_ >/run/variables
    printf '%s\n' '[Unit]' 'Wants=dbus.service systemd-logind.service user@65534.service' After=user@65534.service \
        SuccessAction=exit FailureAction=exit \
        '[Service]' Type=oneshot EnvironmentFile=/run/variables StandardOutput=file:/run/said \
        'ExecStart=/bin/sh -ec "xargs -0 -a /run/words env; touch /run/passed"' >/run/systemd/system/trial.service
    for unit in tmp.mount systemd-tmpfiles-setup.service; do ln -s /dev/null /run/systemd/system/$unit; done
    container=lab unshare --pid --fork --mount --mount-proc sh -ec 'echo 0 >/sys/fs/cgroup/machine/cgroup.procs
        umount -l /sys/fs/cgroup; mount -t tmpfs state /var/lib/systemd
        exec unshare --cgroup /usr/lib/systemd/systemd --unit=trial.service' || true
    cat /run/said; test -e /run/passed"#;

#[rustfmt::skip]
const HOSTS: &[Host] = &[
    Host { name: "linux-6.1", series: Series::Linux6_1, boot_arguments: "",
        refusal: Some(["this kernel has ABI 2", "use Linux 6.2 or later"]), ..PLAIN },
    Host { name: "no-landlock", boot_arguments: "lsm=bpf",
        refusal: Some(["use Landlock", "to the `lsm=` list"]), ..PLAIN },
    Host { name: "no-user-namespaces", boot_arguments: "sysctl.user.max_user_namespaces=0",
        refusal: Some(["restricts user namespaces", "sysctl user.max_user_namespaces"]), ..PLAIN },
    Host { name: "user-namespaces-for-root",
        boot_arguments: "sysctl.kernel.unprivileged_userns_clone=0",
        refusal: Some(["restricts user namespaces", "sysctl kernel.unprivileged_userns_clone=1"]), ..PLAIN },
    Host { name: "linux-6.12", ..PLAIN },
    Host { name: "debian-13", userland: Some("trixie"), has_systemd: true, ..PLAIN },
];

#[derive(clap::Args)]
pub struct Arguments {
    /// The hosts to try [default: all]
    #[arg(value_parser = HOSTS.iter().map(|host| host.name).collect::<Vec<_>>())]
    hosts: Vec<String>,
}

impl Host {
    fn script(&self) -> String {
        let Some([cause, fix]) = self.refusal else {
            let delegation = if self.has_systemd { DELEGATION } else { "" };
            return format!(
                "uname -r; grep PRETTY /etc/os-release; chock doctor\n{REAL_BUILD}\n{delegation}\nchock-escape"
            );
        };
        format!(
            r#"ends() {{
                status=$1 words=$2; shift 2
                "$@" >../said 2>&1 && ended=0 || ended=$?
                cat ../said; test $ended = $status; grep -qF "$words" ../said
            }}
            uname -r
            ends 125 '{cause}' chock run --in-place -- touch ran; test ! -e ran
            ends 2 '{cause}' chock-escape
            ends 1 '{fix}' chock doctor"#
        )
    }
}

fn copy_real_project(workspace: &Workspace, target: &Path) -> Result<()> {
    let metadata: Value = serde_json::from_str(&workspace.cargo().args(["metadata", "--format-version=1"]).read()?)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest = packages.find(|package| package["name"] == "blake3").and_then(|it| it["manifest_path"].as_str());
    let source = Path::new(manifest.context("find the blake3 crate")?).with_file_name("c");
    Command::new("sh").args(["-ec", r#"install -Dm644 -t "$0" *.[ch]"#]).arg(target).current_dir(source).run()
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let (workspace, prefix) = (Workspace::find()?, nobody::open_directory()?);
    workspace.build_programs()?;
    nobody::install(&workspace.release_directory(), workspace.program_names(), prefix.path())?;
    copy_real_project(&workspace, &prefix.path().join("blake3"))?;
    let (mut summary, mut failures) = (String::new(), 0);
    for host in
        HOSTS.iter().filter(|host| arguments.hosts.is_empty() || arguments.hosts.iter().any(|it| it == host.name))
    {
        eprintln!("--> {}", host.name);
        let mut lab = Lab::new(&workspace);
        (lab.series, lab.boot_arguments, lab.needs_image) = (host.series, host.boot_arguments, false);
        lab.userland = host.userland.map(Into::into);
        let mut program = newcomer::program(&workspace, prefix.path(), &host.script())?;
        if host.has_systemd {
            program.words.splice(..0, ["sh", "-ec", UNDER_SYSTEMD, "sh"].map(Into::into));
        }
        let verdict = match lab.run(vec![program]) {
            Ok(0) => if host.refusal.is_some() { "refused, with the cause" } else { "held" }.into(),
            outcome => {
                failures += 1;
                outcome.map_or_else(|error| format!("FAILED: {error:#}"), |_| "FAILED".into())
            }
        };
        summary += &format!("{:<26}{verdict}\n", host.name);
    }
    print!("{summary}");
    ensure!(failures == 0, "{failures} of the hosts neither held nor refused as they should");
    Ok(0)
}
