//! Secrets. The sandbox holds a placeholder; the broker ends TLS for a secret's host and swaps in the value.

mod authority;
mod exchange;
mod scrub;
mod source;
mod websocket;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use chock_policy::network::{Destination, Name, Network, RequestRule};
use chock_stream::Socket;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::Acceptor;
use rustls::{ClientConfig, ServerConfig};
use tokio::time::timeout;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use self::authority::Authority;
use self::scrub::Needles;
pub(crate) use self::source::read_value;
use crate::inspect::check_host;
use crate::trust::Trust;
use crate::{Error, Fault};

/// For the handshakes with the client and the server together.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(30);
const HTTP2: &[u8] = b"h2";
const HTTP1: &[u8] = b"http/1.1";

/// None of these types is `Debug`, so that no value can be printed by mistake.
#[derive(Default)]
pub(crate) struct Custody {
    hosts: HashMap<Destination, Arc<Guarded>>,
    pub placeholders: Vec<(String, String)>,
    pub authority: Option<CertificateDer<'static>>,
}

#[derive(Clone)]
struct Swap {
    placeholder: String,
    value: String,
}

/// A host that gets secrets.
pub(crate) struct Guarded {
    name: Name,
    swaps: Vec<Swap>,
    requests: Vec<RequestRule>,
    needles: Arc<Needles>,
    as_server: ServerConfig,
    as_client: ClientConfig,
}

impl Custody {
    pub fn new(network: &Network, trust: &Trust) -> Result<Self, Error> {
        if network.secrets.is_empty() {
            return Ok(Self::default());
        }
        let mut swaps = BTreeMap::new();
        let mut placeholders = Vec::new();
        for name in network.secrets.iter().map(|secret| &secret.name) {
            if !swaps.contains_key(name) {
                let value = read_value(&format!("the secret {name}"), &network.source_of(name))?;
                let placeholder = format!("chock-placeholder-{}", authority::random_hex()?);
                placeholders.push((name.to_string(), placeholder.clone()));
                swaps.insert(name, Swap { placeholder, value });
            }
        }
        let needles = Arc::new(Needles::new(swaps.values().map(|swap| swap.value.as_str())));
        let authority = Authority::new()?;
        let as_client = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(trust.roots()?)
            .with_no_client_auth();

        let mut hosts = HashMap::new();
        for host in network.secrets.iter().map(|secret| &secret.host) {
            let own = network.secrets.iter().filter(|secret| secret.host == *host);
            let guarded = Guarded {
                name: host.name.clone(),
                swaps: own.filter_map(|secret| swaps.get(&secret.name).cloned()).collect(),
                requests: network.requests.iter().filter(|rule| rule.host == *host).cloned().collect(),
                needles: Arc::clone(&needles),
                as_server: authority.server_for(&host.name)?,
                as_client: as_client.clone(),
            };
            hosts.insert(host.destination(), Arc::new(guarded));
        }
        Ok(Self { hosts, placeholders, authority: Some(authority.certificate()) })
    }

    pub fn of(&self, to: &Destination) -> Option<&Arc<Guarded>> {
        self.hosts.get(to)
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange; the provider that has needs a long C build")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The value of an `Authorization` header.
pub(crate) fn basic(login: &[u8]) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(login))
}

/// Serves one connection to a secret's host. The server is verified first, and chooses the protocol for both sides.
pub(crate) async fn serve(
    host: &Arc<Guarded>,
    inside: &Socket,
    outside: Socket,
    report: impl Fn(Fault) + Send + Sync + 'static,
) -> Result<(), Fault> {
    // hyper wants to own its stream, and the caller's must stay open until the record is made.
    let inside = rustix::io::fcntl_dupfd_cloexec(inside, 0).map_err(Into::into).and_then(Socket::new);
    let inside = inside.map_err(|error| Fault::failed("take a stream", error))?;
    let handshakes = async {
        let start = LazyConfigAcceptor::new(Acceptor::default(), inside).await;
        let start = start.map_err(|_| Fault::Unreadable("it does not start with TLS, which a secret's host must"))?;
        let hello = start.client_hello();
        hello.server_name().map_or(Ok(()), |name| check_host("TLS server name", name.as_bytes(), &host.name))?;

        let mut as_client = host.as_client.clone();
        let offered = hello.alpn().into_iter().flatten().filter(|protocol| [HTTP2, HTTP1].contains(protocol));
        as_client.alpn_protocols = offered.take(2).map(Into::into).collect();
        let name =
            ServerName::try_from(host.name.to_string()).map_err(|error| Fault::failed("name the server", error))?;
        let server = TlsConnector::from(Arc::new(as_client)).connect(name, outside).await.map_err(|error| {
            Fault::failed("verify the server", format_args!("{error}; if its authority is private, pass --ca-file"))
        })?;

        let mut as_server = host.as_server.clone();
        as_server.alpn_protocols.extend(server.get_ref().1.alpn_protocol().map(Into::into));
        let client = start.into_stream(Arc::new(as_server)).await.map_err(|error| {
            Fault::failed("finish TLS with the client", format_args!("{error}; have it trust $SSL_CERT_FILE"))
        })?;
        Ok::<_, Fault>((client, server))
    };
    let (client, server) =
        timeout(HANDSHAKE_DEADLINE, handshakes).await.map_err(|_| Fault::failed("finish TLS", "timed out"))??;

    let is_http2 = server.get_ref().1.alpn_protocol() == Some(HTTP2);
    exchange::serve(Arc::clone(host), Box::new(report), client, server, is_http2).await
}
