//! The logins that `docker login` and `podman login` have stored, and a registry's request for one.

use std::collections::HashMap;
use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use chock_policy::reference::DEFAULT_REGISTRY;
use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};

use crate::refusal;

pub(crate) enum Login {
    /// The value of an `Authorization` header.
    Basic(String),
    RefreshToken(String),
}

impl Login {
    pub fn find(host: &str) -> io::Result<Option<Self>> {
        let key = if host == DEFAULT_REGISTRY { "https://index.docker.io/v1/" } else { host };
        for look_up in [docker_credential::get_podman_credential, docker_credential::get_credential] {
            match look_up(key) {
                Ok(DockerCredential::IdentityToken(token)) => return Ok(Some(Self::RefreshToken(token))),
                Ok(DockerCredential::UsernamePassword(user, password)) => {
                    return Ok(Some(Self::Basic(format!(
                        "Basic {}",
                        BASE64_STANDARD.encode(format!("{user}:{password}"))
                    ))));
                }
                Err(Failure::CredentialDecodingError | Failure::CredentialMismatchError) => {
                    return Err(refusal(format_args!("the stored login for {host} is damaged; log in again")));
                }
                // A helper fails for a host that it has no login for. A public image needs none.
                Err(_) => {}
            }
        }
        Ok(None)
    }
}

/// The scheme of a `WWW-Authenticate` header in lower case, and its parameters.
pub(crate) fn challenge(header: &str) -> (String, HashMap<String, String>) {
    let (scheme, mut rest) = header.trim().split_once(' ').unwrap_or((header, ""));
    let mut parameters = HashMap::new();
    while let Some((name, after)) = rest.split_once('=') {
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
            None => after.split_once(',').unwrap_or((after, "")),
        };
        parameters.insert(name.trim_matches([',', ' ']).to_ascii_lowercase(), value.to_owned());
        rest = after;
    }
    (scheme.to_ascii_lowercase(), parameters)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quoted_value_may_hold_commas_and_equals_signs() {
        let (scheme, found) =
            super::challenge(r#"Bearer Realm="https://a.test/t?x=1", service=a.test,scope="r:a:pull,push""#);
        let found = ["realm", "service", "scope"].map(|name| found.get(name).map(String::as_str));
        assert_eq!(
            (&*scheme, found),
            ("bearer", [Some("https://a.test/t?x=1"), Some("a.test"), Some("r:a:pull,push")])
        );
    }
}
