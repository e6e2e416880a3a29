//! An image in a real registry, and podman to compare with.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::{Project, run_to_end};

/// For a trial, which is given no image.
const SMALL_IMAGE: &str =
    "mkdir -p root/bin; cp $(command -v busybox) root/bin/true; tar -cf root.tar --owner 0 --group 0 -C root .
    umoci init --layout image; umoci new --image image:12; umoci raw add-layer --image image:12 root.tar";

/// Debian's registry on loopback, with one image.
pub struct Registry {
    server: Child,
    pub image: String,
}

impl Registry {
    pub fn start(project: &Project) -> Result<Self> {
        let (address, place) = (TcpListener::bind("127.0.0.1:0")?.local_addr()?, project.path.with_file_name(""));
        let settings =
            format!("version: 0.1\nstorage: {{filesystem: {{rootdirectory: stored}}}}\nhttp: {{addr: '{address}'}}\n");
        std::fs::write(place.join("registry.yml"), settings)?;
        let mut server = Command::new("docker-registry");
        server.args(["serve", "registry.yml"]).current_dir(&place).stdout(Stdio::null()).stderr(Stdio::null());
        let (registry, began) =
            (Self { server: server.spawn()?, image: format!("{address}/debian:12") }, Instant::now());
        while TcpStream::connect(address).is_err() {
            ensure!(began.elapsed().as_secs() < 30, "the registry did not start");
            std::thread::sleep(Duration::from_millis(20));
        }
        let push = format!(
            r#"[ -n "$CHOCK_BENCH_IMAGE" ] || {{ {SMALL_IMAGE}; }}
            skopeo --insecure-policy copy -q --dest-tls-verify=false "oci:${{CHOCK_BENCH_IMAGE:-image}}:12" docker://{}"#,
            registry.image
        );
        run_to_end(Command::new("sh").args(["-ec", &push]).current_dir(place)).map(|()| registry)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        _ = self.server.kill();
        _ = self.server.wait();
    }
}

/// Rootless podman, with all of its state beside the project.
pub struct Podman(pub Project);

impl Podman {
    pub fn command(&self, words: &[&str]) -> Result<Command> {
        let mut podman = self.0.command("podman")?;
        podman.env("XDG_RUNTIME_DIR", self.0.path.with_file_name("home"));
        // crun refuses a host that has both versions of cgroups.
        podman.args([
            "--runtime=runc",
            "--storage-driver=overlay",
            "--cgroup-manager=cgroupfs",
            "--events-backend=none",
            "--log-level=fatal",
        ]);
        podman.args(words);
        Ok(podman)
    }

    /// Runs `/bin/true` in a new container with no network, and removes that.
    pub fn run_true(&self, image: &str) -> Result<Command> {
        self.command(&["run", "--rm", "--network=none", image, "/bin/true"])
    }

    pub fn pull(&self, image: &str) -> Result<()> {
        run_to_end(&mut self.command(&["pull", "--quiet", "--tls-verify=false", image])?)
    }
}

impl Drop for Podman {
    fn drop(&mut self) {
        // This ends the process that holds its user namespace.
        _ = self.command(&["system", "migrate"]).map(|mut command| run_to_end(&mut command));
    }
}
