//! Small images, written as OCI layouts.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use chock_testkit::Need;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::EntryType;

use super::Scene;

/// Only root can lend ids to an ordinary user.
pub const NEEDS: &[Need] = &[Need::Root, Need::Program("busybox"), Need::Program("newuidmap"), Need::Program("jq")];
pub const ARCHITECTURE: &str = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

pub fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

/// A layer's archive. Names go in as they are, so it can be a hostile one.
#[derive(Clone, Default)]
pub struct Layer {
    pub bytes: Vec<u8>,
    owner: u64,
}

impl Layer {
    /// For the entries that follow.
    pub fn owned_by(self, owner: u64) -> Self {
        Self { owner, ..self }
    }

    pub fn header(mut self, kind: EntryType, (path, target): (&str, &str), mode: u32, size: u64) -> Self {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size);
        header.set_uid(self.owner);
        header.set_gid(self.owner);
        header.set_mtime(1_700_000_000);
        header.set_cksum();
        self.bytes.extend(header.as_bytes());
        self
    }

    pub fn file(self, path: &str, mode: u32, content: impl AsRef<[u8]>) -> Self {
        let mut layer = self.header(EntryType::Regular, (path, ""), mode, content.as_ref().len() as u64);
        layer.bytes.extend(content.as_ref());
        layer.bytes.resize(layer.bytes.len().next_multiple_of(512), 0);
        layer
    }

    pub fn directory(self, path: &str, mode: u32) -> Self {
        self.header(EntryType::Directory, (path, ""), mode, 0)
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.header(EntryType::Symlink, (path, target), 0o777, 0)
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.header(EntryType::Link, (path, target), 0o644, 0)
    }

    /// A static busybox with no C library beside it, and the users `root` and `app`.
    pub fn busybox() -> Result<Self> {
        let program = fs::read(chock_testkit::find_program("busybox").context("there is no busybox")?)?;
        let base =
            ["bin", "etc", "home", "opt", "root"].iter().fold(Self::default(), |it, path| it.directory(path, 0o755));
        let base = base.file("bin/busybox", 0o755, program);
        let tools =
            "cat chmod chown dd find head id kill ls mkdir mknod mount mv od rm sh sleep sort stat su touch true wget";
        let base = tools.split(' ').fold(base, |it, name| it.symlink(&format!("bin/{name}"), "busybox"));
        let base = base.file("etc/passwd", 0o644, "root:x:0:0::/root:/bin/sh\napp:x:700:700::/home/app:/bin/sh\n");
        let base = base.file("etc/group", 0o644, "root:x:0:\napp:x:700:\n");
        Ok(base.owned_by(700).directory("home/app", 0o700).owned_by(0))
    }
}

/// An image's blobs. The manifest is the last.
pub struct Image(pub Vec<Vec<u8>>);

pub fn descriptor(kind: &str, bytes: &[u8]) -> Value {
    json!({ "mediaType": kind, "digest": digest(bytes), "size": bytes.len() })
}

impl Image {
    /// `config` has the image's `Env`, `User` and `WorkingDir`.
    pub fn new(layers: &[Layer], config: &Value) -> Self {
        let whole: Vec<_> = layers.iter().map(|layer| [&layer.bytes[..], &[0; 1024]].concat()).collect();
        Self::of_blobs(whole.iter().map(|layer| (gzip(layer), digest(layer))).collect(), config)
    }

    /// Each with the digest that its content is said to have.
    pub fn of_blobs(layers: Vec<(Vec<u8>, String)>, config: &Value) -> Self {
        let (mut blobs, contents): (Vec<_>, Vec<_>) = layers.into_iter().unzip();
        let listed: Vec<_> =
            blobs.iter().map(|it| descriptor("application/vnd.oci.image.layer.v1.tar+gzip", it)).collect();
        let rootfs = json!({ "type": "layers", "diff_ids": contents });
        let config =
            json!({ "os": "linux", "architecture": ARCHITECTURE, "config": config, "rootfs": rootfs }).to_string();
        let described = descriptor("application/vnd.oci.image.config.v1+json", config.as_bytes());
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": described, "layers": listed });
        blobs.extend([config.into(), manifest.to_string().into()]);
        Self(blobs)
    }

    pub fn busybox() -> Result<Self> {
        Ok(Self::new(&[Layer::busybox()?], &json!({})))
    }

    pub fn manifest(&self) -> &[u8] {
        self.0.last().unwrap()
    }

    /// Writes it beside the project, where a script finds it as `oci:../NAME:v1`.
    pub fn save(&self, scene: &Scene, name: &str) -> Result<PathBuf> {
        let layout = scene.top.join(name);
        for blob in &self.0 {
            scene.file(layout.join("blobs").join(digest(blob).replace(':', "/")), blob)?;
        }
        let mut top = descriptor(MANIFEST, self.manifest());
        top["annotations"] = json!({ "org.opencontainers.image.ref.name": "v1" });
        scene.file(layout.join("index.json"), json!({ "schemaVersion": 2, "manifests": [top] }).to_string())?;
        scene.file(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).map(|_| layout)
    }
}

/// Runs the cases of a target whose ordinary user needs subordinate ids.
pub fn run(cases: impl IntoIterator<Item = Vec<chock_testkit::Case>>) -> std::process::ExitCode {
    chock_testkit::lend_ids().expect("lend subordinate ids");
    chock_testkit::run(cases.into_iter().flatten())
}
