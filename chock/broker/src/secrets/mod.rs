//! Prepares a sandbox's secrets, in the supervisor: their values, their placeholders, and the certificates with which
//! the worker stands in for their hosts.

mod authority;
mod source;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use chock_policy::network::{Destination, Network};
use serde::{Deserialize, Serialize};

use self::authority::{Authority, random_hex};
pub(crate) use self::source::read_value;
use crate::Error;
use crate::protocol::{Secret, SecretHost};

#[derive(Default)]
pub(crate) struct Secrets {
    pub hosts: BTreeMap<Destination, SecretHost>,
    /// Each secret's variable, and what the sandbox finds in it.
    pub placeholders: Vec<(String, String)>,
    pub certificates: Certificates,
}

/// What a broker stands in for the secrets' hosts with. Only its own sandbox and that sandbox's forks trust them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Certificates {
    /// The one that signed the others, in DER.
    pub(crate) authority: Vec<u8>,
    /// Each host's certificate and private key.
    hosts: BTreeMap<String, (Vec<u8>, Vec<u8>)>,
}

impl Certificates {
    fn issue(network: &Network) -> Result<Self, Error> {
        let authority = Authority::new()?;
        let hosts =
            network.secrets.iter().map(|secret| Ok((secret.host.to_string(), authority.issue(&secret.host.name)?)));
        Ok(Self { authority: authority.certificate().to_vec(), hosts: hosts.collect::<Result<_, Error>>()? })
    }
}

/// It need not be secret: the sandbox has it, and only the sandbox's own broker gives it a meaning.
fn placeholder(seed: &str, name: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, format!("{seed} {name}").as_bytes());
    format!(
        "chock-placeholder-{:032x}",
        u128::from_le_bytes(digest.as_ref().first_chunk().copied().unwrap_or_default())
    )
}

impl Secrets {
    pub fn read(network: &Network, supervisor: &dyn crate::Supervisor) -> Result<Self, Error> {
        let (seed, inherited) = (supervisor.placeholder_seed(), supervisor.inherited_certificates());
        // A secret may go to several hosts. It is read once, since its source may be a command that asks the user.
        let mut by_name = BTreeMap::new();
        let mut placeholders = Vec::new();
        for name in network.secrets.iter().map(|secret| &secret.name) {
            if !by_name.contains_key(name) {
                let value = read_value(&format!("the secret {name}"), &network.source_of(name), supervisor)?;
                let placeholder = placeholder(&seed.map_or_else(random_hex, |seed| Ok(seed.into()))?, name.as_str());
                placeholders.push((name.to_string(), placeholder.clone()));
                by_name.insert(name, Secret { placeholder, value });
            }
        }

        let has_all =
            |known: &Certificates| network.secrets.iter().all(|it| known.hosts.contains_key(&it.host.to_string()));
        let certificates = inherited.filter(has_all).map_or_else(|| Certificates::issue(network), Ok)?;
        let mut hosts = BTreeMap::new();
        for host in network.secrets.iter().map(|secret| &secret.host) {
            let its_secrets = network.secrets.iter().filter(|secret| secret.host == *host);
            let its_rules = network.requests.iter().filter(|rule| rule.host == *host);
            let (certificate, private_key) = certificates.hosts.get(&host.to_string()).cloned().unwrap_or_default();
            let prepared = SecretHost {
                host: host.to_string(),
                secrets: its_secrets.filter_map(|secret| by_name.get(&secret.name).cloned()).collect(),
                request_rules: its_rules.map(ToString::to_string).collect(),
                certificate,
                private_key,
            };
            hosts.insert(host.destination(), prepared);
        }
        Ok(Self { hosts, placeholders, certificates })
    }
}

/// The value of an `Authorization` header for `USER:PASSWORD`.
pub(crate) fn basic(login: &[u8]) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(login))
}
