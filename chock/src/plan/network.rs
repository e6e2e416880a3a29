//! What the network adds to the private root and the environment.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;

use chock_broker::Broker;
use chock_policy::Origin;
use chock_policy::plan::{Class, Content};

use super::Resolved;
use crate::connect::{INNER_DIRECTORY, INNER_EXECUTABLE};
use crate::root::source;

const BUNDLE: &str = "/.chock/authorities.pem";
const JAVA_BUNDLE: &str = "/.chock/authorities.jks";
/// Each TLS library has its own way to be told whom to trust.
const BUNDLE_VARIABLES: &[&str] = &[
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

impl Resolved {
    pub fn add_network(&mut self, broker: &Broker) {
        let origin = Origin::named("network");
        let resolver = format!("nameserver {}\n", chock_relay::GATEWAY.ip());
        self.root.put("/etc/resolv.conf", Content::File(resolver.into()), &origin);
        let mut variables = broker.placeholders().to_vec();
        if let Some(files) = broker.trust_files() {
            self.root.put(BUNDLE, Content::File(files.pem.clone()), &origin);
            self.root.put(JAVA_BUNDLE, Content::File(files.java.clone()), &origin);
            variables.extend(BUNDLE_VARIABLES.iter().map(|name| (name.to_string(), BUNDLE.into())));
            variables.push(("JAVA_TOOL_OPTIONS".into(), format!("-Djavax.net.ssl.trustStore={JAVA_BUNDLE}")));
        }
        self.root.drop_covered();
        // An executable that has been replaced since it started has no path to mount.
        if let Ok((path, mode)) = std::env::current_exe().and_then(|path| Ok((path.clone(), path.metadata()?.mode()))) {
            let class = if mode & 0o005 == 0o005 { Class::System } else { Class::Granted };
            self.root.put(INNER_EXECUTABLE, Content::ReadOnly(source(path, class)), &origin);
            for (_, search_path) in self.environment.iter_mut().filter(|(name, _)| name == "PATH") {
                search_path.push(format!(":{INNER_DIRECTORY}"));
            }
        }
        // A secret replaces a variable of the same name. The policy's own variables replace the others.
        for (index, (name, value)) in variables.into_iter().enumerate() {
            let name = OsString::from(name);
            self.environment.retain(|(set, _)| *set != name || index >= broker.placeholders().len());
            if !self.environment.iter().any(|(set, _)| *set == name) {
                self.environment.push((name, value.into()));
            }
        }
    }
}
