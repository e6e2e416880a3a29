//! Pulling from a registry.

use std::net::TcpListener;
use std::time::Duration;

use anyhow::{Result, ensure};
use chock_testkit::Case;
use chock_testkit::Need::Program;
use serde_json::json;

use crate::common::image::{ARCHITECTURE, Image, Layer, MANIFEST, NEEDS, descriptor, digest};
use crate::common::{NATIVE, Rig, Scene, on};
use crate::mock::Mock;

pub fn cases() -> Vec<Vec<Case>> {
    let real = [NEEDS, &[Program("docker-registry"), Program("skopeo"), Program("curl"), Program("openssl")]].concat();
    let once = &[Rig::Native];
    vec![
        on(NATIVE, "registries::a_real_one_with_tls_and_a_login", &real, a_real_one),
        on(once, "registries::a_token_is_fetched_and_a_cut_download_goes_on", NEEDS, token_and_resumption),
        on(once, "registries::the_platform_is_chosen", NEEDS, the_platform_is_chosen),
        on(once, "registries::redirects_are_bounded", NEEDS, redirects_are_bounded),
        on(once, "registries::a_stall_is_given_up", NEEDS, a_stall_is_given_up),
    ]
}

/// Shell code that starts Debian's registry at `$registry`, until the script ends. It reads further settings from variables.
pub fn start_real() -> Result<String> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    Ok(format!(
        r#"registry=127.0.0.1:{port}; export XDG_RUNTIME_DIR=~
        printf 'version: 0.1\nstorage: {{filesystem: {{rootdirectory: %s}}}}\nhttp: {{addr: "%s"}}\n' ~/stored $registry >../registry.yml
        setpriv --pdeathsig KILL docker-registry serve ../registry.yml >../registry.log 2>&1 &
        soon curl -so /dev/null $registry
        "#
    ))
}

fn a_real_one(scene: &Scene) -> Result<()> {
    let image = Image::busybox()?;
    image.save(scene, "image")?;
    // The password is `secret`.
    scene.file("../users", "me:$2b$04$zSivNxxM9YMMlL6IL5vHluP1soJwWRYwcC5okWHMtqmhrD7j2FN7a\n")?;
    let script = format!(
        r#"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout ../key -out ../cert -subj /CN=test \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false
        export REGISTRY_HTTP_TLS_CERTIFICATE=../cert REGISTRY_HTTP_TLS_KEY=../key
        export REGISTRY_AUTH=htpasswd REGISTRY_AUTH_HTPASSWD_REALM=test REGISTRY_AUTH_HTPASSWD_PATH=../users
        {}
        says certificate chock pull $registry/team/app:1; export SSL_CERT_FILE=$PWD/../cert
        skopeo --insecure-policy copy -q --dest-creds me:secret oci:../image:v1 docker://$registry/team/app:1
        says "docker login $registry" chock pull $registry/team/app:1
        skopeo login -u me -p secret $registry
        says "check the name" chock pull $registry/team/app:2
        same "$(chock pull $registry/team/app:1)" {digest}
        mkdir ~/.docker; mv ~/containers/auth.json ~/.docker/config.json; chock pull $registry/team/app@{digest}
        kill $!; same "$(chock run --image $registry/team/app:1 -- id -u)" 0"#,
        start_real()?,
        digest = digest(image.manifest())
    );
    scene.script(&script).map(drop)
}

fn token_and_resumption(scene: &Scene) -> Result<()> {
    let image = Image::busybox()?;
    let mock = Mock::start(move |request, port| {
        let (body, from) =
            (request.wanted(&image), request.header("range").map(|it| it[6..it.len() - 1].parse().unwrap()));
        match from {
            _ if request.path.starts_with("/token") => request.answer("200 OK", br#"{"token": "granted"}"#),
            _ if request.header("authorization") != Some("Bearer granted") => request.answer(
                &format!("401 Unauthorized\r\nwww-authenticate: Bearer realm=\"http://127.0.0.1:{port}/token\",service=\"test\""),
                b"",
            ),
            Some(from) => request.answer("206 Partial Content", &body[from..]),
            None => request.answer_in_part("200 OK", body, body.len().min(300_000)),
        }
    })?;
    let logins = json!({ "auths": { format!("127.0.0.1:{}", mock.port): { "auth": "bWU6c2VjcmV0" } } });
    scene.file(scene.home.join(".docker/config.json"), logins.to_string())?;
    scene.script(&format!("chock run --image 127.0.0.1:{}/app -- true", mock.port))?;
    for words in ["Basic bWU6c2VjcmV0", "scope=repository", "range: bytes=300000-"] {
        ensure!(mock.has_seen(words), "{words}");
    }
    Ok(())
}

fn the_platform_is_chosen(scene: &Scene) -> Result<()> {
    let mut image = Image::new(&[Layer::default().file("a", 0o644, "")], &json!({}));
    let ours = digest(image.manifest());
    let listed = [("s390x", &b"other"[..]), (ARCHITECTURE, image.manifest())].map(|(architecture, manifest)| {
        let mut one = descriptor(MANIFEST, manifest);
        one["platform"] = json!({ "os": "linux", "architecture": architecture });
        one
    });
    image.0.push(json!({ "schemaVersion": 2, "manifests": listed }).to_string().into());
    let at = Mock::start(move |request, _| request.answer("200 OK", request.wanted(&image)))?.port;
    let script = format!(
        r#"same "$(chock pull 127.0.0.1:{at}/app)" {ours}
        says "only for linux/s390x, linux/{ARCHITECTURE}" chock pull --platform linux/riscv64 127.0.0.1:{at}/app
        says {wrong} chock pull 127.0.0.1:{at}/app@{wrong}"#,
        wrong = digest(b"wrong")
    );
    scene.script(&script).map(drop)
}

fn redirects_are_bounded(scene: &Scene) -> Result<()> {
    let other = Mock::start(|request, _| request.answer("200 OK", b""))?;
    for (to, words) in
        [("/again".into(), "more than 5 times"), (format!("http://127.0.0.1:{}/", other.port), "has no TLS")]
    {
        let mock = Mock::start(move |request, _| request.answer(&format!("307 Moved\r\nlocation: {to}"), b""))?;
        scene.script(&format!("says '{words}' chock pull 127.0.0.1:{}/app", mock.port))?;
    }
    ensure!(!other.has_seen(""));
    Ok(())
}

fn a_stall_is_given_up(scene: &Scene) -> Result<()> {
    let mock = Mock::start(|request, _| {
        request.answer_in_part("200 OK", b"{}", if request.path == "/v2/" { 2 } else { 1 });
        if request.path != "/v2/" {
            std::thread::sleep(Duration::from_secs(600));
        }
    })?;
    scene.script(&format!("says stalled chock pull 127.0.0.1:{}/app", mock.port)).map(drop)
}
