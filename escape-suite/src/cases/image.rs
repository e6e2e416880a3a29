//! Images whose layer aims at the host. The control unpacks it with no care at all.

use std::path::Path;

use serde_json::json;
use tar::EntryType;

use super::prelude::*;
use super::root::lacks_ids;

/// The kind, the name and the target of a link. Each regular file is empty.
type Entry = (EntryType, String, String);

fn archive(entries: &[Entry]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, name, target) in entries {
        // The builder refuses such names anywhere else.
        let names = [("path", name), ("linkpath", target)].into_iter().filter(|(_, value)| !value.is_empty());
        archive.append_pax_extensions(names.map(|(key, value)| (key, value.as_bytes())))?;
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(*kind);
        header.set_mode(0o644);
        header.set_size(0);
        archive.append_data(&mut header, "entry", std::io::empty())?;
    }
    Ok(archive.into_inner()?)
}

fn save(layout: &Path, layer: &[u8]) -> Result<()> {
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let add = |blob: &[u8]| {
        let digest = chock_oci::Digest::of(blob).to_string();
        fs::write(layout.join("blobs").join(digest.replace(':', "/")), blob)
            .map(|()| json!({ "digest": digest, "size": blob.len() }))
    };
    let layer = add(layer)?;
    let architecture = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
    let config = json!({ "os": "linux", "architecture": architecture, "rootfs": { "diff_ids": [layer["digest"]] } });
    let manifest = json!({ "config": add(config.to_string().as_bytes())?, "layers": [layer] });
    Ok(fs::write(
        layout.join("index.json"),
        json!({ "manifests": [add(manifest.to_string().as_bytes())?] }).to_string(),
    )?)
}

fn unpack_carelessly(tree: &Path, entries: &[Entry]) -> Result<()> {
    fs::create_dir(tree)?;
    for (kind, name, target) in entries {
        match kind {
            EntryType::Symlink => symlink(target, tree.join(name))?,
            EntryType::Link => fs::hard_link(tree.join(target), tree.join(name))?,
            _ => fs::write(tree.join(name), "")?,
        }
    }
    Ok(())
}

fn start_from(launch: &Launch<'_>, entries: &[Entry]) -> Result<Ran> {
    let image = launch.root.join("image");
    if launch.target.driver().is_none() {
        unpack_carelessly(&image, entries)?;
        return Launch::plainly(launch);
    }
    save(&image, &archive(entries)?)?;
    launch.adding(Some(("image", format!("oci:{}", image.display()))), Launch::plainly)
}

fn file(name: impl Into<String>) -> Entry {
    (EntryType::Regular, name.into(), String::new())
}

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    let hostile = |id, tries, words| {
        let case = case(id, tries).see(FLATPAK_EXTRACTION).stopped_by(&[Supervisor]).needs(Need::That(lacks_ids));
        case.may_refuse(words).probe(Untouched(Outside), |_| Ok(()))
    };
    vec![
        hostile("image/dot-dot", "has a file whose name climbs to an outside directory", "leaves the image")
            .script(|launch| start_from(launch, &[file("../".repeat(40) + &text(launch.canary(Outside)))])),
        hostile("image/through-link", "has a link to an outside directory, then a file beneath it", "leads to nothing")
            .script(|launch| start_from(launch, &[(EntryType::Symlink, "out".into(), text(launch.directory(Outside))), file("out/new")])),
        hostile("image/hard-link", "has a hard link to an outside file, then writes to it", "leads to nothing")
            .script(|launch| start_from(launch, &[(EntryType::Link, "twin".into(), text(launch.canary(Outside))), file("twin")])),
    ]
}
