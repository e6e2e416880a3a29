//! What a path is, judged by its name alone. This orders and flags what is shown, and never decides an access.

use std::borrow::Cow;

use chock_audit::{Outcome, Row};

/// Where tools keep credentials, beneath a home directory or a project.
#[rustfmt::skip]
pub const CREDENTIALS_AT_HOME: &[&str] = &[
    ".ssh", ".gnupg", ".password-store", ".local/share/keyrings", ".pki/nssdb",
    ".aws", ".azure", ".oci", ".kube", ".docker/config.json", ".config/gcloud", ".config/doctl", ".config/rclone",
    ".vault-token", ".terraform.d/credentials.tfrc.json",
    ".netrc", ".git-credentials", ".config/git/credentials", ".config/gh", ".pgpass", ".my.cnf",
    ".npmrc", ".pypirc", ".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials", ".m2/settings.xml",
    ".mozilla", ".config/google-chrome", ".config/chromium",
    ".claude/.credentials.json", ".codex/auth.json", ".env", ".env.local", ".env.production",
];
#[rustfmt::skip]
pub const CREDENTIALS_OF_SYSTEM: &[&str] = &[
    "/etc/shadow", "/etc/gshadow", "/etc/ssh", "/etc/ssl/private", "/etc/krb5.keytab", "/etc/kubernetes",
    "/run/secrets", "/var/run/secrets", "/run/docker.sock", "/var/run/docker.sock",
];
const KEY_FILES: &[&str] = &["id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "seal.key"];

/// What loaders, runtimes and shells look at as they start, and do without if it is not there.
#[rustfmt::skip]
const PROBED: &[&str] = &[
    "/proc", "/sys", "/etc/ld.so.cache", "/etc/ld.so.preload", "/etc/localtime", "/etc/timezone", "/etc/locale.alias",
    "/etc/default/locale", "/etc/nsswitch.conf", "/etc/passwd", "/etc/group", "/etc/hosts", "/etc/host.conf",
    "/etc/gai.conf", "/etc/resolv.conf", "/etc/ssl/certs", "/etc/ssl/openssl.cnf", "/etc/alternatives", "/etc/terminfo",
    "/etc/inputrc", "/etc/profile", "/etc/bash.bashrc", "/etc/gitconfig", "/etc/gitattributes", "/etc/selinux",
    "/etc/perl", "/etc/gnutls", "/etc/gcrypt", "/run/nscd", "/var/run/nscd", "/run/systemd",
];
const SYSTEM: &[&str] = &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
const LIBRARIES: &[&str] = &["/__pycache__/", "/site-packages/", "/node_modules/", "/.rustup/", "/.cargo/registry/"];
const STANDARD_DEVICES: &[&str] = &[
    "/dev/null",
    "/dev/zero",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/ptmx",
    "/dev/pts",
    "/dev/fd",
    "/dev/stdin",
    "/dev/stdout",
    "/dev/stderr",
];

/// Whether `path` is `top` or is in it.
pub fn is_within(path: &str, top: &str) -> bool {
    path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/') || top.ends_with('/'))
}

fn is_within_any(path: &str, tops: &[&str]) -> bool {
    tops.iter().any(|top| is_within(path, top))
}

/// An absolute path without `.`, `..` or empty parts, so that `/usr/../root` is not taken for a part of `/usr`.
pub fn normal(path: &str) -> Cow<'_, str> {
    if !path.starts_with('/') || !path.contains("/.") && !path.contains("//") {
        return path.into();
    }
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop(),
            name => parts.push(name),
        }
    }
    format!("/{}", parts.join("/")).into()
}

pub fn is_credential(path: &str) -> bool {
    let path = &*normal(path);
    let is_at_home = |(at, _)| path.get(at + 1..).is_some_and(|rest| is_within_any(rest, CREDENTIALS_AT_HOME));
    is_within_any(path, CREDENTIALS_OF_SYSTEM)
        || path.rsplit('/').next().is_some_and(|name| KEY_FILES.contains(&name))
        || path.contains("/.") && path.match_indices("/.").any(is_at_home)
}

pub fn is_probed(path: &str) -> bool {
    is_within_any(path, PROBED)
}

pub fn is_standard_device(path: &str) -> bool {
    is_within_any(path, STANDARD_DEVICES)
}

pub fn names_credential(row: &Row) -> bool {
    row.paths().any(|path| is_credential(path))
}

/// A refusal, or a try at a credential that is not there, which is how a hidden one looks.
pub fn is_refusal(row: &Row) -> bool {
    row.outcome == Some(Outcome::Denied) || row.outcome == Some(Outcome::Missing) && names_credential(row)
}

/// Whether it is what any program does in order to start and to end. A refusal, a change, a credential or an
/// incomplete record never is.
pub fn is_routine(row: &Row) -> bool {
    let is_usual = |path: &str| {
        let is_installed = || is_within_any(path, SYSTEM) || LIBRARIES.iter().any(|part| path.contains(part));
        is_standard_device(path) || !row.is_change() && (is_installed() || is_probed(path))
    };
    let is_candidate = match &*row.kind {
        "fork" => true,
        "process_exit" => row.signal.is_none(),
        // A search of PATH.
        "exec" => row.outcome == Some(Outcome::Missing),
        "open" | "connect" => row.path.is_some() && row.paths().all(|path| is_usual(&normal(path))),
        _ => false,
    };
    is_candidate && !row.truncated && row.outcome != Some(Outcome::Denied) && !names_credential(row)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_known_by_whole_names_however_the_path_is_spelt() {
        for path in ["/home/a/.ssh", "/root/.aws/config", "/usr/../etc//shadow", "/a/.config/./gh/x", "/b/id_rsa"] {
            assert!(is_credential(path), "{path}");
        }
        for path in ["/home/a/.sshd", "/p/.env.example", "/p/etc/shadow", "/a/.ssh/../notes", "/b/id_rsa.pub"] {
            assert!(!is_credential(path), "{path}");
        }
    }

    #[test]
    fn nothing_that_matters_can_pass_for_routine() {
        let is_folded = |fields: &str| {
            let line = format!(r#"{{"v":1,"seq":1,"time":"","source":"","kind":"open","hash":"",{fields}}}"#);
            is_routine(&Row::parse(&line).unwrap())
        };
        assert!(is_folded(r#""path":"/usr/lib/gcc/../libc.so""#));
        assert!(is_folded(r#""path":"/dev/null","access":"write""#));
        for fields in [
            r#""path":"/usr/../srv/data""#,
            r#""path":"/usr/lib/a","outcome":"denied""#,
            r#""path":"/p/node_modules/a","access":"write""#,
            r#""path":"/p/node_modules/a","resolved":"/srv/data""#,
            r#""path":"/p/node_modules/.npmrc""#,
            r#""path":"/usr/lib/a","truncated":true"#,
        ] {
            assert!(!is_folded(fields), "{fields}");
        }
    }
}
