//! Why a host refuses namespaces, and what to do about it. Settings are only read here.

use std::path::Path;

#[derive(Debug, Default)]
pub struct Host {
    apparmor_restricts: bool,
    unprivileged_clone_off: bool,
    none_allowed: bool,
    in_container: bool,
    has_filter: bool,
    executable: String,
}

const DOCKER: &str = "Docker: `--security-opt seccomp=unconfined --security-opt apparmor=unconfined \
    --security-opt systempaths=unconfined`, with `--user` or `--cap-add SYS_ADMIN`\n\
    Podman: `--security-opt unmask=ALL`\n\
    Either, on a host with SELinux: `--security-opt label=disable` too\n\
    Kubernetes: `hostUsers: false`, `procMount: Unmasked`, and `{type: Unconfined}` as `seccompProfile` and `appArmorProfile`";

impl Host {
    pub fn observe() -> Self {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let setting = |path, value| read(path).trim() == value;
        Self {
            apparmor_restricts: setting("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1"),
            unprivileged_clone_off: setting("/proc/sys/kernel/unprivileged_userns_clone", "0"),
            none_allowed: setting("/proc/sys/user/max_user_namespaces", "0"),
            in_container: ["/.dockerenv", "/run/.containerenv", "/run/systemd/container"]
                .iter()
                .any(|marker| Path::new(marker).exists())
                || ["container", "KUBERNETES_SERVICE_HOST"].iter().any(|name| std::env::var_os(name).is_some()),
            has_filter: read("/proc/self/status").lines().any(|line| line.split_whitespace().eq(["Seccomp:", "2"])),
            executable: std::env::current_exe()
                .map_or("/usr/local/bin/chock".into(), |path| path.display().to_string()),
        }
    }

    pub fn fix_for_namespaces(&self) -> Option<String> {
        let set = |setting| format!("run `sudo sysctl {setting}`, and put that setting in /etc/sysctl.d to keep it");
        Some(if self.none_allowed {
            format!("user namespaces are turned off; {}", set("user.max_user_namespaces=16384"))
        } else if self.unprivileged_clone_off {
            format!("only root may create them; {}", set("kernel.unprivileged_userns_clone=1"))
        } else if self.in_container && self.apparmor_restricts {
            format!(
                "the host's AppArmor gives them to no unconfined program, so the container needs a profile. On the host, put \
                 this in /etc/apparmor.d/chock-container:\n  abi <abi/4.0>,\n  profile chock-container flags=(unconfined) \
                 {{ userns, }}\nand load it with `sudo apparmor_parser -r`. Then start the container as below, but with \
                 `--security-opt apparmor=chock-container`, or the `appArmorProfile` \
                 `{{type: Localhost, localhostProfile: chock-container}}`\n{DOCKER}"
            )
        } else if self.in_container {
            format!("this container's restrictions forbid them. Start it with\n{DOCKER}")
        } else if self.apparmor_restricts {
            format!(
                "AppArmor gives them only to programs whose profile says so, as on Ubuntu 24.04. Put this in \
                 /etc/apparmor.d/chock:\n  abi <abi/4.0>,\n  profile chock \"{}\" flags=(unconfined) {{ userns, }}\n\
                 then run `sudo apparmor_parser -r /etc/apparmor.d/chock`",
                self.executable
            )
        } else if self.has_filter {
            format!(
                "chock runs under a system call filter, from a container, a sandbox or systemd's RestrictNamespaces. For a container:\n{DOCKER}"
            )
        } else {
            "use a kernel with CONFIG_USER_NS, run outside any chroot, and under root keep CAP_SYS_ADMIN".into()
        })
    }

    pub fn fix_for_proc(&self) -> Option<String> {
        let start =
            if self.in_container { "this container masks" } else { "something, such as a container, has mounted over" };
        Some(format!("{start} parts of /proc, so the kernel refuses a new one. Start the container with\n{DOCKER}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_gets_its_own_fix() {
        let host = || Host { executable: "/opt/chock".into(), ..Host::default() };
        for (host, fix) in [
            (
                Host { apparmor_restricts: true, ..host() },
                "profile chock \"/opt/chock\" flags=(unconfined) { userns, }",
            ),
            (
                Host { apparmor_restricts: true, in_container: true, ..host() },
                "--security-opt apparmor=chock-container",
            ),
            (Host { unprivileged_clone_off: true, ..host() }, "kernel.unprivileged_userns_clone=1"),
            (Host { none_allowed: true, in_container: true, ..host() }, "user.max_user_namespaces"),
            (Host { has_filter: true, ..host() }, "RestrictNamespaces"),
            (host(), "CONFIG_USER_NS"),
        ] {
            assert!(host.fix_for_namespaces().unwrap().contains(fix), "{host:?}");
        }
    }
}
