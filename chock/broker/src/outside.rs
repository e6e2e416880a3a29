//! Everything that the broker asks of the host's network, behind one seam so that tests can record it.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::pin::Pin;
use std::process::{Command, Stdio};

use chock_policy::network::Name;

const GETENT: &str = "/usr/bin/getent";

pub type Pending<'a, T> = Pin<Box<dyn Future<Output = io::Result<T>> + Send + 'a>>;

pub trait Outside: Send + Sync {
    fn resolve<'a>(&'a self, name: &'a Name) -> Pending<'a, Vec<IpAddr>>;
    fn dial(&self, to: SocketAddr) -> Pending<'_, TcpStream>;
    /// The addresses of the host's interfaces.
    fn own_addresses(&self) -> io::Result<Vec<IpAddr>>;
}

/// The host's own resolver and sockets.
#[derive(Clone, Copy, Debug)]
pub struct System {
    /// Whether this executable can load the host's name service modules, such as the one for mDNS. A static one cannot.
    pub loads_modules: bool,
}

/// Whether the text of `nsswitch.conf` has hosts looked up anywhere but in /etc/hosts and the DNS.
fn names_a_module(nsswitch: &str) -> bool {
    let lines = nsswitch.lines().filter_map(|line| line.split('#').next()?.trim().strip_prefix("hosts:"));
    lines.flat_map(str::split_whitespace).any(|word| !["files", "dns"].contains(&word))
}

/// Asks the host's own C library, through the program that comes with it.
fn look_up_with_getent(name: &str) -> io::Result<Vec<IpAddr>> {
    let mut getent = Command::new(GETENT);
    let answer = getent.args(["ahosts", "--", name]).stdin(Stdio::null()).stderr(Stdio::null()).output()?;
    let answer = String::from_utf8_lossy(&answer.stdout);
    let for_streams = answer.lines().filter(|line| line.contains(" STREAM"));
    let found: Vec<_> = for_streams.filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect();
    if found.is_empty() { Err(io::Error::other("the host's name services do not know it")) } else { Ok(found) }
}

impl System {
    fn look_up(self, name: &str) -> io::Result<Vec<IpAddr>> {
        let needs_getent = !self.loads_modules
            && std::fs::read_to_string("/etc/nsswitch.conf").is_ok_and(|text| names_a_module(&text))
            && Path::new(GETENT).exists();
        if needs_getent {
            return look_up_with_getent(name);
        }
        Ok((name, 0).to_socket_addrs()?.map(|found| found.ip()).collect())
    }
}

impl Outside for System {
    fn resolve<'a>(&'a self, name: &'a Name) -> Pending<'a, Vec<IpAddr>> {
        let (system, name) = (*self, name.clone());
        Box::pin(async move { tokio::task::spawn_blocking(move || system.look_up(name.as_str())).await? })
    }

    fn dial(&self, to: SocketAddr) -> Pending<'_, TcpStream> {
        Box::pin(async move { tokio::net::TcpStream::connect(to).await?.into_std() })
    }

    fn own_addresses(&self) -> io::Result<Vec<IpAddr>> {
        Ok(if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_module_for_hosts_counts() {
        assert!(!names_a_module("passwd: files systemd\nhosts:   files dns # mdns\n#hosts: wins\n"));
        assert!(names_a_module("hosts: files mdns4_minimal [NOTFOUND=return] dns\n"));
    }

    #[test]
    fn getent_finds_what_the_library_does() {
        let found = look_up_with_getent("localhost").unwrap();
        let expected = System { loads_modules: true }.look_up("localhost").unwrap();
        assert!(found.iter().all(|address| expected.contains(address)), "{found:?}");
    }
}
