//! A client of the distribution protocol, for one repository.

use std::io::{self, Read};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chock_policy::reference::DEFAULT_REGISTRY;
use serde::Deserialize;
use ureq::http::{StatusCode, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::login::{Login, challenge};
use crate::manifest::{parse, read_document};
use crate::source::Source;
use crate::{Digest, refusal};

/// How long a registry may say nothing.
const PATIENCE: Duration = Duration::from_secs(15);
/// A registry that sends less than this within its patience has stalled too.
const LEAST_BYTES: usize = 16 << 10;
const MAX_REDIRECTS: usize = 5;
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

type Response = ureq::http::Response<Body>;

pub(crate) struct Registry {
    agent: Agent,
    host: String,
    /// `SCHEME://HOST`
    origin: String,
    repository: String,
    version: String,
    authorization: Option<String>,
}

fn stalled() -> io::Error {
    refusal(format_args!("the registry has stalled for {} s; try again, which goes on from there", PATIENCE.as_secs()))
}

fn explain(error: ureq::Error) -> io::Error {
    match error {
        ureq::Error::Timeout(_) => stalled(),
        other => other.into_io(),
    }
}

fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn origin_of(url: &Uri) -> String {
    format!("{}://{}", url.scheme_str().unwrap_or_default(), url.authority().map_or("", |it| it.as_str()))
}

fn to_url(text: &str) -> io::Result<Uri> {
    text.parse().map_err(|_| refusal("the registry named an address that is not valid"))
}

fn header_of(response: &Response, name: header::HeaderName) -> &str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange; the provider that has needs a long C build")]
fn new_agent(is_local: bool) -> Agent {
    let authorities = rustls_native_certs::load_native_certs().certs;
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::from(authorities.iter().map(|der| Certificate::from_der(der).to_owned())))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .user_agent(concat!("chock/", env!("CARGO_PKG_VERSION")))
        .proxy(if is_local { None } else { ureq::Proxy::try_from_env() })
        .timeout_resolve(Some(PATIENCE))
        .timeout_connect(Some(PATIENCE))
        .timeout_recv_response(Some(PATIENCE))
        .timeout_per_read(Some(PATIENCE))
        .timeout_per_write(Some(PATIENCE));
    config.tls_config(tls.build()).build().into()
}

/// A body that fails once it comes too slowly.
struct Paced<R> {
    body: R,
    since: Instant,
    bytes: usize,
}

fn body_of(response: Response) -> impl Read {
    Paced { body: response.into_body().into_reader(), since: Instant::now(), bytes: 0 }
}

impl<R: Read> Read for Paced<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.body.read(buffer).map_err(|error| explain(error.into()))?;
        self.bytes += count;
        if self.bytes >= LEAST_BYTES {
            (self.since, self.bytes) = (Instant::now(), 0);
        }
        if count > 0 && self.since.elapsed() > PATIENCE { Err(stalled()) } else { Ok(count) }
    }
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

impl Registry {
    pub fn connect(host: &str, repository: &str, version: &str) -> io::Result<Self> {
        let address = if host == DEFAULT_REGISTRY { "registry-1.docker.io" } else { host };
        let mut origin = format!("https://{address}");
        let is_local = is_loopback(&to_url(&origin)?);
        let agent = new_agent(is_local);
        // As for Docker, a registry on this machine need not have TLS. One that has it answers plain HTTP with 400, or not at all.
        if is_local {
            match agent.get(format!("http://{address}/v2/")).call() {
                Ok(answer) if answer.status() != StatusCode::BAD_REQUEST => origin = format!("http://{address}"),
                Err(ureq::Error::Timeout(_)) => return Err(stalled()),
                _ => {}
            }
        }
        Ok(Self {
            agent,
            host: host.into(),
            origin,
            repository: repository.into(),
            version: version.into(),
            authorization: None,
        })
    }

    /// Whether the registry may send this client to another server: one with TLS, unless only one of the two is on this machine.
    fn may_go_to(&self, url: &Uri) -> io::Result<bool> {
        let own = to_url(&self.origin)?;
        Ok(origin_of(url) == self.origin || url.scheme_str() == Some("https") && is_loopback(url) == is_loopback(&own))
    }

    /// Large registries keep their blobs on other servers. Those never get the login.
    fn follow(&self, mut url: Uri, (name, value): (&str, &str)) -> io::Result<(Response, bool)> {
        for _ in 0..=MAX_REDIRECTS {
            let (mut request, is_own) = (self.agent.get(&url).header(name, value), origin_of(&url) == self.origin);
            if is_own && let Some(authorization) = &self.authorization {
                request = request.header(header::AUTHORIZATION, authorization);
            }
            let response = request.call().map_err(explain)?;
            if !response.status().is_redirection() {
                return Ok((response, is_own));
            }
            let location = header_of(&response, header::LOCATION);
            url = to_url(&if location.starts_with('/') { origin_of(&url) + location } else { location.into() })?;
            if !self.may_go_to(&url)? {
                let to = origin_of(&url);
                return Err(refusal(format_args!(
                    "the registry redirects to {to}, which has no TLS or is in another network"
                )));
            }
        }
        Err(refusal(format_args!("the registry redirects more than {MAX_REDIRECTS} times")))
    }

    fn get(&mut self, path: &str, extra: (&str, &str)) -> io::Result<Response> {
        let url = to_url(&format!("{}/v2/{}/{path}", self.origin, self.repository))?;
        let (mut response, is_own) = self.follow(url.clone(), extra)?;
        // A token also runs out during a long pull.
        if is_own && response.status() == StatusCode::UNAUTHORIZED {
            self.authorization = self.authorize(header_of(&response, header::WWW_AUTHENTICATE))?;
            response = self.follow(url, extra)?.0;
        }
        self.check(response.status()).map(|()| response)
    }

    fn check(&self, status: StatusCode) -> io::Result<()> {
        let remedy = match status {
            _ if status.is_success() => return Ok(()),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                format!("check the name, and log in with `docker login {0}` or `podman login {0}`", self.host)
            }
            StatusCode::NOT_FOUND => "check the name and the tag".into(),
            _ => "try again later".into(),
        };
        Err(refusal(format_args!("the registry answered {status}; {remedy}")))
    }

    fn authorize(&self, header: &str) -> io::Result<Option<String>> {
        let ((scheme, parameters), login) = (challenge(header), Login::find(&self.host)?);
        let (Some(realm), "bearer") = (parameters.get("realm"), scheme.as_str()) else {
            return Ok(if let Some(Login::Basic(basic)) = login { Some(basic) } else { None });
        };
        let realm = to_url(realm)?;
        let are_both_local = is_loopback(&realm) && is_loopback(&to_url(&self.origin)?);
        if !are_both_local && !self.may_go_to(&realm)? {
            let at = origin_of(&realm);
            return Err(refusal(format_args!(
                "the registry wants a login at {at}, which has no TLS or is in another network"
            )));
        }
        let scope = format!("repository:{}:pull", self.repository);
        let wanted = [("service", parameters.get("service").map_or("", String::as_str)), ("scope", &scope)];
        let answer = match &login {
            Some(Login::RefreshToken(token)) => {
                let grant = [("grant_type", "refresh_token"), ("client_id", "chock"), ("refresh_token", token)];
                self.agent.post(realm).send_form(grant.into_iter().chain(wanted))
            }
            Some(Login::Basic(basic)) => {
                self.agent.get(realm).query_pairs(wanted).header(header::AUTHORIZATION, basic).call()
            }
            None => self.agent.get(realm).query_pairs(wanted).call(),
        };
        let answer = answer.map_err(explain)?;
        self.check(answer.status())?;
        let Token { token, access_token } = parse(&read_document(body_of(answer))?, "token")?;
        Ok(token.or(access_token).map(|token| format!("Bearer {token}")))
    }

    fn manifest_of(&mut self, version: &str) -> io::Result<Vec<u8>> {
        read_document(body_of(self.get(&format!("manifests/{version}"), ("accept", MANIFEST_TYPES))?))
    }
}

impl Source for Registry {
    fn top(&mut self) -> io::Result<Vec<u8>> {
        let manifest = self.manifest_of(&self.version.clone())?;
        if let Ok(pinned) = Digest::try_from(self.version.clone()) {
            pinned.expect(&Digest::of(&manifest))?;
        }
        Ok(manifest)
    }

    fn manifest(&mut self, digest: &Digest) -> io::Result<Vec<u8>> {
        self.manifest_of(&digest.to_string())
    }

    fn blob(&mut self, digest: &Digest, offset: u64) -> io::Result<(u64, Box<dyn Read + '_>)> {
        let range = format!("bytes={offset}-");
        let response =
            self.get(&format!("blobs/{digest}"), if offset == 0 { ("accept", "*/*") } else { ("range", &range) })?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok((start, Box::new(body_of(response))))
    }
}
