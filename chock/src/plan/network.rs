//! What the network adds to the private root and the environment.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use chock_broker::{Broker, TrustFiles};
use chock_policy::Origin;
use chock_policy::plan::{Class, Content};
use serde_json::json;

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

/// Where the distributions have their bundles. GnuTLS, and so wget, looks only there.
const USUAL_BUNDLES: &[&str] = &[
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/tls/cert.pem",
];
const USUAL_JAVA_BUNDLES: &[&str] = &["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];
const CERTIFICATE_DIRECTORIES: &[&str] = &["/etc/ssl/certs", "/etc/pki/tls/certs"];
/// Where Chromium, Chrome and Chrome for Testing read their administrator's settings.
const BROWSER_SETTINGS: &[&str] = &["/etc/chromium", "/etc/opt/chrome", "/etc/opt/chrome_for_testing"];

impl Resolved {
    /// Whether each bundle that the host has in a usual place leads to a file that the sandbox has too.
    fn has_the_hosts_bundles(&self) -> bool {
        let usual = USUAL_BUNDLES
            .iter()
            .chain(USUAL_JAVA_BUNDLES)
            .filter_map(|path| Some((Path::new(path), Path::new(path).canonicalize().ok()?)));
        let is_whole = |(path, real): (&Path, PathBuf)| self.root.has(path) || self.root.shows(path) && path == real;
        let whole: Vec<_> = usual.map(is_whole).collect();
        !whole.is_empty() && !whole.contains(&false)
    }

    /// Returns the variables that lead to the files.
    fn add_trust(&mut self, files: &TrustFiles, has_image: bool, origin: &Origin) -> Vec<(String, String)> {
        self.root.put(BUNDLE, Content::File(files.pem.clone()), origin);
        self.root.put(JAVA_BUNDLE, Content::File(files.java.clone()), origin);
        if !files.added.is_empty() || !self.has_the_hosts_bundles() {
            let is_system = |content: &Content| content.source().is_none_or(|source| source.class == Class::System);
            for directory in CERTIFICATE_DIRECTORIES {
                if self.root.at(directory.as_ref()).is_some_and(is_system) {
                    self.root.clear(directory);
                }
            }
            for (places, bundle, bytes) in
                [(USUAL_BUNDLES, BUNDLE, &files.pem), (USUAL_JAVA_BUNDLES, JAVA_BUNDLE, &files.java)]
            {
                for place in places {
                    // An image keeps what is put in it, and a later start may have no bundle for a link to lead to.
                    let content = if has_image { Content::File(bytes.clone()) } else { Content::Link(bundle.into()) };
                    self.root.put(place, content, origin);
                }
            }
        }
        // A browser has a list of authorities of its own, and sends a decoy that the broker would have to ask about.
        let settings = json!({ "CACertificates": files.added, "EncryptedClientHelloEnabled": false });
        for directory in BROWSER_SETTINGS {
            self.root.put(
                Path::new(directory).join("policies/managed/chock.json"),
                Content::File(settings.to_string().into()),
                origin,
            );
        }
        let mut variables: Vec<_> = BUNDLE_VARIABLES.iter().map(|name| (name.to_string(), BUNDLE.into())).collect();
        // Java prints a line about this variable at each start, so it is set only where a JDK's own list would not do.
        if !files.added.is_empty() {
            variables.push(("JAVA_TOOL_OPTIONS".into(), format!("-Djavax.net.ssl.trustStore={JAVA_BUNDLE}")));
        }
        variables
    }

    pub fn add_network(&mut self, broker: &Broker, trust: Option<&TrustFiles>, has_image: bool) {
        let origin = Origin::named("network");
        let resolver = format!("nameserver {}\n", chock_relay::GATEWAY.ip());
        self.root.put("/etc/resolv.conf", Content::File(resolver.into()), &origin);
        let mut variables = broker.placeholders().to_vec();
        if let Some(files) = trust {
            variables.extend(self.add_trust(files, has_image, &origin));
        }
        self.root.drop_covered();
        // A server outlives an upgrade. Its executable then has no path to mount, so the one in its place stands in.
        let own = std::env::current_exe().unwrap_or_default();
        let path =
            own.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or_else(|| own.clone(), Into::into);
        if let Ok(mode) = path.metadata().map(|status| status.mode()) {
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
