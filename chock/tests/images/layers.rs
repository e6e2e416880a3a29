//! What a sandbox sees of an image.

use std::fs;
use std::path::Path;

use anyhow::Result;
use chock_testkit::Case;
use chock_testkit::Need::Program;
use serde_json::json;

use crate::common::image::{Image, Layer, NEEDS, digest};
use crate::common::{EVERY_RIG, NATIVE, Rig, Scene, on, slow};

pub fn cases() -> Vec<Vec<Case>> {
    let with =
        |more: &[&'static str]| NEEDS.iter().copied().chain(more.iter().copied().map(Program)).collect::<Vec<_>>();
    vec![
        on(EVERY_RIG, "layers::give_the_tree_that_umoci_gives", &with(&["umoci"]), give_the_tree_that_umoci_gives),
        slow(on(
            EVERY_RIG,
            "layers::the_image_s_settings_apply_and_the_host_s_system_is_absent",
            NEEDS,
            settings_apply,
        )),
        slow(on(EVERY_RIG, "layers::musl_and_no_shell", &with(&["musl-gcc"]), musl_and_no_shell)),
        on(NATIVE, "layers::come_in_each_format", &with(&["skopeo"]), come_in_each_format),
        on(NATIVE, "layers::are_stored_once_and_stay_while_needed", NEEDS, are_stored_once),
        on(NATIVE, "layers::may_be_more_than_an_overlay_stacks", NEEDS, may_be_many),
        on(&[Rig::Native], "layers::a_stored_fork_and_its_image_open", NEEDS, a_stored_fork_and_its_image_open),
    ]
}

fn give_the_tree_that_umoci_gives(scene: &Scene) -> Result<()> {
    let first = Layer::busybox()?.directory("opt/opaque", 0o755).file("opt/opaque/old", 0o644, "old");
    let first = first.directory("opt/gone", 0o755).file("opt/gone/file", 0o644, "x").file("opt/removed", 0o644, "x");
    let first =
        first.file("opt/to-directory", 0o644, "x").directory("opt/to-file", 0o755).file("opt/to-file/x", 0o600, "");
    let first = first.directory("opt/real", 0o750).symlink("opt/link", "/opt/real").file("opt/set-id", 0o4755, "x");
    let first = first.owned_by(33).file("opt/theirs", 0o400, "theirs").hard_link("opt/twin", "opt/theirs");
    let first = first.directory("opt/closed", 0o500).file("opt/closed/in", 0o000, "in").directory("opt/sticky", 0o3777);
    let second = Layer::default().file("opt/opaque/before", 0o644, "new").file("opt/opaque/.wh..wh..opq", 0o644, "");
    let second =
        second.file("opt/.wh.gone", 0o644, "").file("opt/.wh.removed", 0o644, "").file("opt/link/through", 0o644, "");
    let second = second.directory("opt/to-directory", 0o711).file("opt/to-file", 0o640, "file").file(
        "opt/closed/more",
        0o644,
        "",
    );
    let second = second.header(tar::EntryType::Fifo, ("opt/pipe", ""), 0o620, 0).file("./opt/a b/implied", 0o644, "");
    let third = Layer::default().directory("opt/gone", 0o755).file("opt/gone/again", 0o644, "again");
    let layout = Image::new(&[first, second, third], &json!({})).save(scene, "image")?;

    let list = "find bin home opt -type d -exec stat -c '%n %a %u %g' {} + -o -exec stat -c '%N %F %a %u %g %s %h %Y' {} + | sort";
    let theirs =
        format!("umoci unpack --image '{}:v1' bundle >&2; chroot bundle/rootfs sh -c \"{list}\"", layout.display());
    let theirs =
        crate::common::Ran::of(std::process::Command::new("sh").args(["-ec", &theirs]).current_dir(&scene.top))?
            .ok()?;
    let ours = scene.run(&["--image", "oci:../image:v1"], &format!("cd /; {list}"))?.ok()?;
    anyhow::ensure!(ours == theirs && ours.contains("opt/real/through"), "ours:\n{ours}\numoci's:\n{theirs}");
    Ok(())
}

fn settings_apply(scene: &Scene) -> Result<()> {
    let config = json!({ "Env": ["PATH=/bin", "MODE=image"], "User": "app", "WorkingDir": "/opt" });
    let image = Image::new(&[Layer::busybox()?], &config);
    image.save(scene, "image")?;
    let script = format!(
        r#"echo here >file; image=--image=oci:../image:v1
        same "$(run one 'echo $MODE $(id -un) $HOME $PWD $(ls /usr/lib file 2>/dev/null)' $image --no-project)" "image app /home/app /opt"
        same "$(chock log one --json | jq -r 'select(.kind == "start") | .enforced.image')" {}
        same "$(run two 'echo $MODE $(id -u) $(cat file); touch /bin/new made' $image --user root --env MODE=own)" "own 0 here"
        chock apply two; test -O made
        run three 'test ! -e /bin/new' $image"#,
        digest(image.manifest())
    );
    scene.script(&script).map(drop)
}

fn musl_and_no_shell(scene: &Scene) -> Result<()> {
    scene.script(r#"printf '#include <stdio.h>\nint main(){puts("hello");}' | musl-gcc -xc - -o ../hello"#)?;
    let loader = &format!("lib/ld-musl-{}.so.1", std::env::consts::ARCH);
    let layer = Layer::default().file("hello", 0o755, fs::read(scene.top.join("hello"))?);
    Image::new(&[layer.file(loader, 0o755, fs::read(Path::new("/").join(loader))?)], &json!({}))
        .save(scene, "image")?;
    scene.script(r#"same "$(chock run $DRIVER --image oci:../image -- /hello)" hello"#).map(drop)
}

fn come_in_each_format(scene: &Scene) -> Result<()> {
    Image::new(&[Layer::busybox()?, Layer::default().file("opt/top", 0o644, "top")], &json!({}))
        .save(scene, "image")?;
    let script = r#"copy() { XDG_RUNTIME_DIR=~ skopeo --insecure-policy copy -q oci:../image:v1 "$@"; }
        copy oci:../zstd:v1 --dest-compress-format zstd; copy oci-archive:../oci.tar; copy docker-archive:../docker.tar:a/b:1
        grep -rq tar+zstd ../zstd/blobs
        for image in oci:../zstd oci-archive:../oci.tar docker-archive:../docker.tar; do
            same "$(CHOCK_HOME=$(mktemp -dp ..) && CHOCK_HOME=$(realpath $CHOCK_HOME) && chock run --image $image -- cat /opt/top)" top
        done
        says "v1" chock pull oci:../image:other; says "cannot use the image" chock pull oci-archive:../none.tar"#;
    scene.script(script).map(drop)
}

fn are_stored_once(scene: &Scene) -> Result<()> {
    for name in ["one", "two"] {
        Image::new(&[Layer::busybox()?, Layer::default().file("opt/name", 0o644, name)], &json!({}))
            .save(scene, name)?;
    }
    let script = r#"copies() { find "$CHOCK_HOME/images" -name busybox 2>/dev/null | wc -l; }
        chock pull oci:../one; chock pull oci:../two; same $(copies) 1
        same "$(chock images --json | jq '.images | length')" 2
        start box --image oci:../one; inside 'echo kept >/opt/new; chown 9:9 /opt/new'; chock stop box
        says box chock images --remove oci:../one; chock images --remove oci:../two; rm -r ../one
        chock start box; same "$(inside 'echo $(cat /opt/name; stat -c " %u" /opt/new)')" "one 9"
        chock rm -f box; chock prune; same $(copies) 0
        says "there is no image" chock images --remove oci:../two"#;
    scene.script(script).map(drop)
}

fn may_be_many(scene: &Scene) -> Result<()> {
    let numbered =
        |n: u32| Layer::default().file(&format!("opt/{n}"), 0o644, "").file(&format!("opt/.wh.{}", n - 1), 0o644, "");
    let layers: Vec<_> = [Layer::busybox()?].into_iter().chain((1..100).map(numbered)).collect();
    Image::new(&layers, &json!({})).save(scene, "image")?;
    scene.script(r#"same "$(run one 'ls /opt' --image oci:../image)" 99"#).map(drop)
}

/// The fixture has a stopped fork, with a record of version 2, its frozen layer, and a store of images of version 1.
fn a_stored_fork_and_its_image_open(scene: &Scene) -> Result<()> {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/fork-v2.tar.gz");
    let script = format!(
        r#"mkdir -m 700 "$CHOCK_HOME"; tar -C "$CHOCK_HOME" --numeric-owner --xattrs -xf '{}'
        sed -i "s|/src/st|$CHOCK_HOME|" "$CHOCK_HOME"/sandboxes/fork/*.json "$CHOCK_HOME"/sandboxes/fork/policy.toml
        same "$(chock images --json | jq -r '.images[].reference')" oci:/src/image:v1
        others=fork; chock start fork; chock cp fork:/file one; chock cp fork:/kept two; same "$(echo $(cat one two))" "x kept""#,
        fixture.display()
    );
    scene.script(&script).map(drop)
}
