//! Images and disks that mean harm. Each gets a refusal, and leaves the store whole.

use anyhow::Result;
use chock_testkit::Case;
use serde_json::json;
use tar::EntryType;

use crate::common::image::{Image, Layer, NEEDS, digest, gzip};
use crate::common::{NATIVE, Rig, Scene, on};

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        on(NATIVE, "hostile::layers_are_refused", NEEDS, layers_are_refused),
        on(NATIVE, "hostile::a_wrong_digest_is_refused", NEEDS, a_wrong_digest_is_refused),
        on(NATIVE, "hostile::kills_and_pulls_at_once_leave_the_store_whole", NEEDS, kills_and_pulls_at_once),
        on(&[Rig::Native], "hostile::a_full_disk_leaves_the_store_whole", NEEDS, a_full_disk),
    ]
}

/// Checks that a pull for each driver says `words`, and keeps nothing.
fn is_refused(scene: &Scene, words: &str) -> Result<()> {
    let script = format!(
        r#"for driver in native microvm; do says '{words}' chock pull --driver $driver oci:../bad; done
        same "$(chock images --json | jq -c .images)" []
        same "$(find "$CHOCK_HOME"/images/trees "$CHOCK_HOME"/images/blobs -mindepth 1 ! -empty)" """#
    );
    scene.script(&script).map(drop)
}

fn layers_are_refused(scene: &Scene) -> Result<()> {
    let canary = scene.file(scene.top.join("outside/canary"), "untouched")?;
    let (outside, new) = (crate::common::text(canary.parent().unwrap()), Layer::default);
    let hostile = [
        ("the path leaves the image", new().file("../../../../../outside/canary", 0o644, "x")),
        ("the link leaves the image", new().symlink("up", "../..").file("up/x", 0o644, "x")),
        ("leads to nothing in the image", new().symlink("out", outside).file("out/canary", 0o644, "x")),
        ("the hard link leads to nothing", new().hard_link("twin", &format!("{outside}/canary"))),
        ("the whiteout leaves its directory", new().file("a/.wh...", 0o644, "")),
        ("it is a device", new().header(EntryType::Block, ("dev/sda", ""), 0o666, 0)),
        ("a sandbox has those below", new().owned_by(100_000).file("a", 0o644, "")),
        ("expands to more than", new().header(EntryType::Regular, ("huge", ""), 0o644, 1 << 40)),
        ("cut short", new().header(EntryType::Regular, ("short", ""), 0o644, 1 << 20)),
    ];
    for (words, layer) in hostile {
        Image::new(&[layer], &json!({})).save(scene, "bad")?;
        is_refused(scene, words)?;
    }
    anyhow::ensure!(std::fs::read_to_string(canary)? == "untouched");
    Ok(())
}

fn a_wrong_digest_is_refused(scene: &Scene) -> Result<()> {
    let layer = Layer::default().file("a", 0o644, "a");
    let image = Image::new(std::slice::from_ref(&layer), &json!({}));
    for blob in &image.0 {
        let mut changed = blob.clone();
        changed[blob.len() / 2] ^= 1;
        let layout = image.save(scene, "bad")?;
        scene.file(layout.join("blobs").join(digest(blob).replace(':', "/")), changed)?;
        is_refused(scene, &digest(blob))?;
    }
    Image::of_blobs(vec![(gzip(&layer.bytes), digest(b"other"))], &json!({})).save(scene, "bad")?;
    is_refused(scene, &digest(b"other"))
}

fn with_many_files(scene: &Scene) -> Result<()> {
    let many = (0..3000).fold(Layer::default(), |it, number| it.file(&format!("opt/{number}"), 0o644, [b'x'; 2000]));
    Image::new(&[Layer::busybox()?, many], &json!({})).save(scene, "image").map(drop)
}

const IS_WHOLE: &str = r#"same "$(chock run --image oci:../image -- sh -c 'cat /opt/*' | wc -c)" 6000000"#;

fn kills_and_pulls_at_once(scene: &Scene) -> Result<()> {
    with_many_files(scene)?;
    let script = format!(
        r#"for pause in 0.01 0.03 0.06 0.1 0.2; do
            "$CHOCK" pull oci:../image & sleep $pause; kill -9 $! || true; wait $! || true
            "$CHOCK" pull oci:../image & chock pull oci:../image; wait $!
            {IS_WHOLE}; chock images --remove oci:../image
        done"#
    );
    scene.script(&script).map(drop)
}

fn a_full_disk(scene: &Scene) -> Result<()> {
    with_many_files(scene)?;
    // The target's mount namespace is its own.
    let script = format!(
        r#"mkdir "$CHOCK_HOME"; mount -t tmpfs -o size=512k,mode=700 none "$CHOCK_HOME"; trap 'umount -l "$CHOCK_HOME"' EXIT
        for size in 6m 99m; do
            fails chock pull oci:../image 2>../said; grep -i 'space\|room' ../said
            same "$(chock images --json | jq -c .images)" []; mount -o remount,size=$size "$CHOCK_HOME"
        done
        {IS_WHOLE}"#
    );
    scene.script(&script).map(drop)
}
