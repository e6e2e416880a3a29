//! `chock policy`: write, check, understand and trust a policy.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use chock_common::Context as _;
use chock_policy::plan::Content;
use chock_policy::{Driver, FORMAT_VERSION, Layer};
use serde_json::json;

use super::options::Options;
use super::{doctor, exposure, say, table};
use crate::error::{Error, Result};
use crate::home::Home;
use crate::plan::Resolved;
use crate::policy::{FILE_NAME, find_project, read_file, trust};

#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub enum PolicyCommand {
    /// Write a chock.toml for this project, and trust it
    Init(Place),
    /// Check the policy against this host and name what it exposes, without running anything
    Check(Options),
    /// List every setting and grant in force, with its origin
    Show {
        #[command(flatten)]
        options: Options,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Accept the project's chock.toml as it is now, so that it may grant as well as narrow
    Trust(Place),
    /// Print a chock.toml that grants no more than these settings of srt or Claude Code do
    Import(super::import::Import),
    /// Print the JSON Schema of chock.toml
    Schema,
}

#[derive(Debug, clap::Args)]
pub struct Place {
    /// The project [default: this git checkout, or this directory]
    #[arg(long, value_name = "DIR")]
    project: Option<PathBuf>,
}

impl Place {
    fn file(&self, home: &Home) -> Result<PathBuf> {
        let project = match &self.project {
            Some(named) => named.canonicalize().doing(format_args!("find {}", named.display()))?,
            None => find_project(&std::env::current_dir().doing("find the current directory")?, home),
        };
        Ok(project.join(FILE_NAME))
    }
}

impl PolicyCommand {
    pub fn perform(self) -> Result<u8> {
        match self {
            Self::Init(place) => init(&place)?,
            Self::Check(options) => check(&options.load()?)?,
            Self::Show { options, json } => show(&options.load()?, json)?,
            Self::Trust(place) => accept(&place)?,
            Self::Import(import) => import.perform()?,
            Self::Schema => table::print_json(&chock_policy::schema())?,
        }
        Ok(0)
    }
}

fn check(policy: &crate::Policy) -> Result<()> {
    Resolved::unstarted(policy)?;
    let search_path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let findings =
        exposure::findings(&policy.settings, &exposure::User { home: policy.home.user.clone(), search_path })?;
    for finding in &findings {
        say(finding);
    }
    match findings.len() {
        0 => say("the policy is valid, and no grant or host is known to expose anything"),
        1 => say("the policy is valid, with 1 finding"),
        count => say(format_args!("the policy is valid, with {count} findings")),
    }
    Ok(())
}

fn template(driver: Driver) -> String {
    format!(
        r#"# What commands in this project's sandboxes may do. Each key is also a flag: see `chock run --help`.
# After an edit, run `chock policy trust`. Until then this file can only narrow the policy.
version = {FORMAT_VERSION}

# "microvm" puts a hypervisor around the sandbox, and is the one for untrusted code. "native" runs everywhere.
driver = "{driver}"

# read = ["~/datasets"]
# write = ["../build-cache"]
# hide = ["**/.env"]
# env = ["CI", "MODE=test"]
# allow = ["example.com:443"]
# memory = "4GiB"
# timeout = "10m"
"#
    )
}

fn init(place: &Place) -> Result<()> {
    let home = Home::find()?;
    let path = place.file(&home)?;
    let exists = || Error::state(format_args!("{} exists already; edit it, or remove it first", path.display()));
    if path.symlink_metadata().is_ok() {
        return Err(exists());
    }
    let guest = doctor::try_driver(&home, Driver::Microvm);
    let text = template(if guest.is_ok() { Driver::Microvm } else { Driver::Native });
    match File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Err(exists()),
        written => written.doing(format_args!("write {}", path.display()))?,
    }
    trust::trust(&home, &path, text.as_bytes())?;
    let driver =
        if guest.is_ok() { "the microvm driver" } else { "the native driver; `chock doctor` says what microvm lacks" };
    say(format_args!("wrote and trusted {}, with {driver}", path.display()));
    Ok(())
}

fn accept(place: &Place) -> Result<()> {
    let home = Home::find()?;
    let path = place.file(&home)?;
    let bytes = read_file(&path, false).doing(format_args!("read {}", path.display()))?;
    let layer = Layer::from_file(&path, &bytes, home.user.as_deref())?;
    trust::trust(&home, &path, &bytes)?;
    say(format_args!("trusted {} as it is now:", path.display()));
    let rows = layer.entries().iter().map(|entry| [entry.key.name.to_owned(), entry.setting.to_string()]);
    table::print_rows(["KEY", "VALUE"], rows)
}

/// What a call can do with a part of its root. Chock's own small files and links are left out.
fn access(content: &Content) -> Option<&'static str> {
    Some(match content {
        Content::ReadOnly(_) => "read",
        Content::Writable(_) => "write",
        Content::Overlay { .. } => "copy",
        Content::Device { .. } => "device",
        Content::Scratch { .. } => "scratch",
        Content::Mask => "hidden",
        _ => return None,
    })
}

fn show(policy: &crate::Policy, json: bool) -> Result<()> {
    let resolved = Resolved::unstarted(policy)?;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let settings: Vec<_> =
        policy.settings.explain().into_iter().map(|(key, value, origin)| [key.into(), value, origin]).collect();
    let paths = resolved
        .root
        .iter()
        .filter_map(|(path, content, origin)| Some([access(content)?.into(), text(path), origin.to_string()]));
    let paths: Vec<[String; 3]> = paths.collect();
    if json {
        let ignored = policy
            .settings
            .ignored()
            .iter()
            .map(|entry| json!({ "key": entry.key.name, "origin": entry.origin.to_string() }));
        return table::print_json(&json!({
            "project": policy.project,
            "settings": settings.iter().map(|[key, value, origin]| json!({ "key": key, "value": value, "origin": origin })).collect::<Vec<_>>(),
            "paths": paths.iter().map(|[access, path, origin]| json!({ "access": access, "path": path, "origin": origin })).collect::<Vec<_>>(),
            "ignored": ignored.collect::<Vec<_>>(),
        }));
    }
    table::print_rows(["KEY", "VALUE", "ORIGIN"], settings)?;
    table::print("\n")?;
    table::print_rows(["ACCESS", "PATH", "ORIGIN"], paths)
}
