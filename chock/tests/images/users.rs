//! Root and other users inside.

use anyhow::Result;
use chock_testkit::Case;
use chock_testkit::Need::Program;

use crate::common::image::{Image, Layer, NEEDS};
use crate::common::{EVERY_RIG, NATIVE, Rig, Scene, on, slow};

pub fn cases() -> Vec<Vec<Case>> {
    let with_podman = [NEEDS, &[Program("podman"), Program("runc")]].concat();
    vec![
        slow(on(
            EVERY_RIG,
            "users::root_has_power_over_the_sandbox_alone",
            NEEDS,
            root_has_power_over_the_sandbox_alone,
        )),
        on(&[Rig::User], "users::the_container_recipe_works_under_podman", &with_podman, under_podman),
        on(NATIVE, "users::root_needs_no_image", NEEDS, root_needs_no_image),
        on(&[Rig::Native], "users::without_subordinate_ids_the_fix_is_named", NEEDS, without_subordinate_ids),
    ]
}

fn root_has_power_over_the_sandbox_alone(scene: &Scene) -> Result<()> {
    Image::busybox()?.save(scene, "image")?;
    let script = r#"start box --image oci:../image
        inside 'echo bob:x:800:800::/home/bob:/bin/sh >>/etc/passwd; mkdir /home/bob; chown bob /home/bob'
        inside 'su bob -c "umask 077; mkdir ~/own; echo mine >~/own/file"'
        same "$(inside 'cat /home/bob/own/file')" mine
        same "$(chock exec box --user bob -- id -un)" bob
        fails chock exec box --user app -- cat /home/bob/own/file
        says "nobody-here" chock exec box --user nobody-here -- true
        fails inside 'mount -t tmpfs none /opt'; fails inside 'mknod /opt/disk b 8 0'
        inside 'echo x >tool; mkdir -m 700 closed; echo y >closed/file; chown -R bob closed tool; chmod 6755 tool'
        chock apply box
        same "$(cat closed/file)" y; test -O closed/file; same "$(find . -perm /6000)" ""
        same "$(stat -c %a "$CHOCK_HOME")" 700
        chock stop box; chock verify box
        chock log box --json | jq -es 'any(.path == "/home/bob/own/file" and .errno == "EACCES")'
        chock rm box; fails test -e "$CHOCK_HOME/sandboxes/box""#;
    scene.script(script).map(drop)
}

fn root_needs_no_image(scene: &Scene) -> Result<()> {
    let script = r#"mkdir ../out
        same "$(run one 'id -u; touch ../out/made' --user root --write ../out)" 0; test -O ../out/made
        fails run two 'chown 5 ../out/made' --user root --write ../out
        fails run three 'touch /usr/new' --user root"#;
    scene.script(script).map(drop)
}

fn without_subordinate_ids(scene: &Scene) -> Result<()> {
    let script = r#"cp "$CHOCK" ../copy; chown -R 4242:4242 ..
        says "usermod --add-subuids" setpriv --reuid 4242 --regid 4242 --clear-groups ../copy run --user root -- true"#;
    scene.script(script).map(drop)
}

fn under_podman(scene: &Scene) -> Result<()> {
    let chock = Layer::default().file("bin/chock", 0o755, std::fs::read(&scene.executable)?);
    Image::new(&[Layer::busybox()?, chock], &serde_json::json!({})).save(scene, "image")?;
    let page = include_str!("../../../docs/harnesses.md");
    let recipe = page.split("```").find_map(|block| block.strip_prefix("sh\npodman run")).unwrap().trim_end();
    let script = format!(
        r#"podman() {{ XDG_RUNTIME_DIR=~ command podman --runtime=/usr/sbin/runc --storage-driver=overlay --cgroup-manager=cgroupfs --events-backend=none "$@"; }}
        trap 'podman system migrate' EXIT; cd ..; image=$(podman pull -q oci:image:v1)
        says "Start the container with" podman run --rm --network=none $image chock doctor
        podman run --network=none {} | grep chock"#,
        recipe.replace("IMAGE", "$image")
    );
    scene.script(&script).map(drop)
}
