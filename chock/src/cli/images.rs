//! `chock pull` and `chock images`.

use chock_common::Context as _;
use chock_oci::{Named, Platform, Progress, Store};
use chock_policy::{Context, Driver, Reference};
use serde_json::json;

use super::{say, table};
use crate::error::{Error, ErrorKind, Result};
use crate::home::Home;
use crate::images;
use crate::policy::Policy;
use crate::text::sample;

const READING: &str = "read the store of images";

fn parse(text: &str, home: &Home) -> Result<Reference> {
    let context =
        Context { home: home.user.clone(), directory: std::env::current_dir().doing("find the current directory")? };
    Reference::parse(text, &context).map_err(|bad| Error::new(ErrorKind::Policy, bad))
}

#[derive(Debug, clap::Args)]
pub struct Pull {
    /// [HOST/]NAME[:TAG], oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE
    reference: String,
    /// Take the image for this platform [default: this host's]
    #[arg(long, value_name = "OS/ARCHITECTURE")]
    platform: Option<Platform>,
    /// Unpack it for this driver; any other unpacks it at its first use
    #[arg(long)]
    driver: Option<Driver>,
}

impl Pull {
    pub fn perform(self) -> Result<u8> {
        let builder =
            self.driver.into_iter().fold(Policy::builder().set("no-project", "true"), |it, driver| it.driver(driver));
        let policy = Policy { progress: Progress::Shown, ..builder.load()? };
        let (reference, store) = (parse(&self.reference, &policy.home)?, images::open_store(&policy.home)?);
        let pulled = images::pull(&policy, &store, &reference, &self.platform.unwrap_or_else(Platform::of_this_host))?;
        table::print(format_args!("{}\n", pulled.described.digest)).map(|()| 0)
    }
}

#[derive(Debug, clap::Args)]
pub struct Images {
    /// Remove this image, and the layers that no other has
    #[arg(long, value_name = "REFERENCE")]
    remove: Option<String>,
    /// Print JSON
    #[arg(long, conflicts_with = "remove")]
    json: bool,
}

fn remove(home: &Home, store: &Store, text: &str) -> Result<()> {
    store.take_whole().doing("lock the store of images")?;
    let reference = parse(text, home)?.to_string();
    let is_meant = |named: &Named| named.reference == reference || named.digest.to_string() == text;
    let doomed: Vec<_> = store.names().doing(READING)?.into_iter().filter(is_meant).collect();
    if doomed.is_empty() {
        return Err(Error::state(format_args!("there is no image {reference}; `chock images` lists them")));
    }
    doomed.iter().try_for_each(|named| store.forget(named)).doing("remove the image")?;
    images::remove_garbage(home, store, |_| false)?;
    let dependents = images::dependents(home)?;
    let users = dependents.iter().filter(|(_, digest)| doomed.iter().any(|named| named.digest == *digest));
    let users = sample(users.map(|(stored, _)| &stored.record.name));
    if !users.is_empty() {
        say(format_args!(
            "its files stay for these sandboxes: {users}; `chock prune` frees them once those are removed"
        ));
    }
    Ok(())
}

impl Images {
    pub fn perform(self) -> Result<u8> {
        let home = Home::find()?;
        let store = images::open_store(&home)?;
        if let Some(reference) = &self.remove {
            return remove(&home, &store, reference).map(|()| 0);
        }
        let mut all = Vec::new();
        for named in store.names().doing(READING)? {
            let layers = store.image(&named.digest).doing(READING)?.map(|image| image.layers).unwrap_or_default();
            all.push((named, layers.iter().map(|layer| layer.bytes).sum::<u64>()));
        }
        if self.json {
            let describe = |(it, bytes): &(Named, u64)| json!({ "reference": it.reference, "digest": it.digest, "platform": it.platform.to_string(), "bytes": bytes });
            return table::print_json(&json!({ "images": all.iter().map(describe).collect::<Vec<_>>() })).map(|()| 0);
        }
        let rows = all.into_iter().map(|(it, bytes)| {
            [it.reference, it.platform.to_string(), format!("{} MiB", bytes.div_ceil(1 << 20)), it.digest.to_string()]
        });
        table::print_rows(["REFERENCE", "PLATFORM", "SIZE", "DIGEST"], rows).map(|()| 0)
    }
}
