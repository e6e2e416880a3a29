//! Chromium, and the Encrypted Client Hello that it offers to every server.

use std::time::Duration;

use anyhow::{Result, ensure};
use chock_testkit::Need::Program;
use chock_testkit::{Case, scaled};

use crate::common::{EVERY_RIG, Ran, Rig, Scene, on, slow};
use crate::programs::{ALLOW, ECH_SERVER, HTTP1_SERVER, Origin, PYTHON, SECRET, VALUE};
use crate::server::{Server, strs};

pub fn cases() -> Vec<Vec<Case>> {
    let (shell, python) = (&[Program("chromium-headless-shell")], &["openssl", "python3"].map(Program));
    vec![
        slow(on(EVERY_RIG, "browsers::chromium_loads_a_page_and_saves_a_screenshot", &[Program("chromium")], chromium)),
        on(&[Rig::User], "browsers::the_headless_shell_s_decoy_passes", shell, headless_shell),
        slow(on(EVERY_RIG, "browsers::an_ech_offer_passes_only_to_a_server_without_keys", python, offers)),
    ]
}

/// Those of Playwright's flags that bear on processes, files or the network.
const PLAYWRIGHT_FLAGS: &str = "--headless --no-sandbox --disable-field-trial-config --disable-background-networking \
    --disable-breakpad --disable-component-update --disable-default-apps --disable-dev-shm-usage --disable-extensions \
    --no-first-run --password-store=basic --use-mock-keychain --no-service-autorun --disable-sync \
    --enable-unsafe-swiftshader --user-data-dir=/tmp/profile";
const HAS_KEYS: &str = "turn Encrypted Client Hello off";

/// Returns how many connections the broker made to the server, and how many it carried.
fn takes_a_screenshot(scene: &Scene, browser: &str, grant: &str) -> Result<[usize; 2]> {
    let server = Server::start(scene)?;
    scene.file(server.files.join("page"), "<h1>hello</h1><img src=picture>")?;
    // A process of Chromium's gives up if it takes 15 seconds to start, as it does when it is emulated.
    let seconds = scaled(Duration::from_secs(90)).as_secs();
    let script = format!(
        "{browser} {PLAYWRIGHT_FLAGS} --ipc-connection-timeout={seconds} --screenshot=/tmp/page.png https://ok.test:$PORT/page >&2 && head -c4 /tmp/page.png"
    );
    let flags = server.flags(&[grant, "--memory=2g", &format!("--timeout={seconds}s")]);
    let ran = Ran::of(scene.command(&strs(&flags), &script).env("KEY", VALUE))?;
    // An error page would give a screenshot too, but only the real one asks for the picture.
    let has_loaded = server.seen().iter().any(|request| request.contains("/picture"));
    ensure!(has_loaded && ran.stdout.ends_with("PNG"), "{ran:#?}");
    connections(scene)
}

fn connections(scene: &Scene) -> Result<[usize; 2]> {
    let mut log = scene.log()?;
    log.retain(|record| record["source"] == "broker" && record["host"] == "ok.test");
    Ok(["connect", "close"].map(|kind| log.iter().filter(|record| record["kind"] == kind).count()))
}

/// It reads the sandbox's policy file, so it trusts the added authorities and sends no decoy.
fn chromium(scene: &Scene) -> Result<()> {
    let [made, carried] = takes_a_screenshot(scene, "chromium", if scene.rig == Rig::User { ALLOW } else { SECRET })?;
    ensure!(made == carried, "the broker had to ask the server about a decoy");
    Ok(())
}

/// It reads no policy file, and so does not know the test's authority either.
fn headless_shell(scene: &Scene) -> Result<()> {
    let [made, carried] = takes_a_screenshot(scene, "chromium-headless-shell --ignore-certificate-errors", ALLOW)?;
    ensure!(made > carried, "the browser sent no decoy");
    Ok(())
}

fn offers(scene: &Scene) -> Result<()> {
    // 65037 is the extension's number.
    let script = r#"for offer in '' '-serverinfo 65037' '-serverinfo 65037'; do
        openssl s_client -brief $offer -connect ok.test:$PORT 2>&1 | grep -c ESTABLISHED; done; true"#;
    let one_at_a_time = [PYTHON, "-c", ECH_SERVER, "without-keys"];
    for server in [&one_at_a_time[..], &[PYTHON, "-c", HTTP1_SERVER, "old"]] {
        let printed = Origin::start(scene, server)?.visit(scene, ALLOW, script)?.ok()?;
        ensure!(printed == "1\n1\n1\n", "{printed}");
        ensure!(connections(scene)? == [4, 3], "the server was not asked just once");
    }
    let ran = Origin::start(scene, &[PYTHON, "-c", ECH_SERVER])?.visit(scene, ALLOW, script)?.failed(0, &[HAS_KEYS])?;
    ensure!(ran.stdout == "1\n0\n0\n", "{ran:?}");
    let is_denied = |record: &&serde_json::Value| record["source"] == "broker" && record["outcome"] == "denied";
    let log = scene.log()?;
    ensure!(log.iter().filter(is_denied).count() == 2, "{log:?}");
    Ok(())
}
