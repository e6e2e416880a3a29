//! Getting an image's blobs into the store. Nothing is kept under a digest that it does not have.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};

use chock_policy::Reference;

use crate::digest::Hashing;
use crate::local::{Files, Layout, Saved};
use crate::manifest::{Configuration, Manifest, parse, read_document};
use crate::registry::Registry;
use crate::source::Source;
use crate::{Digest, Image, Layer, Platform, Progress, Store, refusal};

/// An index may lead to another.
const MAX_NESTING: usize = 4;
/// How often a connection may break within one blob, if each try gets further.
const MAX_RESUMPTIONS: u32 = 20;
const BUFFER_BYTES: usize = 256 << 10;

/// The image is not [recorded](Store::record) yet. `platform` is refused if the image is for another.
pub fn fetch(store: &Store, reference: &Reference, platform: &Platform, progress: Progress) -> io::Result<Image> {
    let mut source: Box<dyn Source> = match reference {
        Reference::Registry { host, repository, version } => Box::new(Registry::connect(host, repository, version)?),
        Reference::Layout { directory, tag } => {
            Box::new(Layout { files: Files::directory(directory)?, tag: tag.clone() })
        }
        Reference::OciArchive { file, tag } => Box::new(Layout { files: Files::archive(file)?, tag: tag.clone() }),
        Reference::DockerArchive { file, tag } => {
            return for_platform(from_docker_archive(store, &Files::archive(file)?, tag.as_deref())?, platform);
        }
    };
    let image = for_platform(describe(&mut *source, platform)?, platform)?;
    for (number, layer) in image.layers.iter().enumerate() {
        let step = format!("pulling layer {} of {}", number + 1, image.layers.len());
        download(store, &mut *source, layer, (progress, &step))?;
    }
    Ok(image)
}

fn for_platform(image: Image, platform: &Platform) -> io::Result<Image> {
    if platform.takes(&image.platform) {
        return Ok(image);
    }
    Err(refusal(format_args!("it is for {}, and this needs {platform}; build or choose one for that", image.platform)))
}

fn describe(source: &mut dyn Source, platform: &Platform) -> io::Result<Image> {
    let mut bytes = source.top()?;
    for _ in 0..MAX_NESTING {
        match parse(&bytes, "manifest")? {
            Manifest { manifests: Some(all), .. } => {
                let fitting = all.iter().find(|one| one.platform.as_ref().is_none_or(|its| platform.takes(its)));
                let chosen = fitting.ok_or_else(|| {
                    let others: Vec<_> =
                        all.iter().flat_map(|one| &one.platform).take(20).map(Platform::to_string).collect();
                    refusal(format_args!("it has no image for {platform}, only for {}", others.join(", ")))
                })?;
                bytes = source.manifest(&chosen.digest)?;
                chosen.digest.expect(&Digest::of(&bytes))?;
            }
            Manifest { config: Some(config), layers, .. } => {
                let configuration = read_document(source.blob(&config.digest, 0)?.1)?;
                config.digest.expect(&Digest::of(&configuration))?;
                let blobs = layers.into_iter().flatten().map(|layer| (layer.digest, layer.size)).collect();
                return Image::new(Digest::of(&bytes), parse(&configuration, "configuration")?, blobs);
            }
            _ => return Err(refusal("its manifest is of Docker's first version, or of no image; push it again")),
        }
    }
    Err(refusal(format_args!("its indexes are nested more than {MAX_NESTING} deep")))
}

fn download(
    store: &Store,
    source: &mut dyn Source,
    layer: &Layer,
    (progress, step): (Progress, &str),
) -> io::Result<()> {
    let (path, partial) = (store.blob(&layer.blob), store.blob(&layer.blob).with_extension("partial"));
    if path.exists() {
        return Ok(());
    }
    let _turn = Store::take_turn(&path)?;
    if path.exists() {
        return Ok(());
    }
    let file = File::options().read(true).append(true).create(true).open(&partial)?;
    store.check_room(layer.bytes.saturating_sub(file.metadata()?.len()))?;
    let bar = progress.begin(step, layer.bytes);
    let mut tries = 0;
    let found = loop {
        let before = file.metadata()?.len();
        match add_the_rest(&file, source, layer, &bar) {
            Ok(found) => break found,
            Err(error) if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
                fs::remove_file(&partial)?;
                return Err(error);
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(error),
            Err(error) if tries == MAX_RESUMPTIONS || file.metadata()?.len() <= before => return Err(error),
            Err(_) => tries += 1,
        }
    };
    layer.blob.expect(&found).inspect_err(|_| _ = fs::remove_file(&partial))?;
    Store::publish(&file, &partial, &path)
}

/// Returns the digest of the whole file.
fn add_the_rest(
    mut file: &File,
    source: &mut dyn Source,
    layer: &Layer,
    bar: &indicatif::ProgressBar,
) -> io::Result<Digest> {
    let present = file.metadata()?.len();
    let (start, rest) = source.blob(&layer.blob, if present < layer.bytes { present } else { 0 })?;
    file.set_len(start)?;
    file.rewind()?;
    let mut earlier = Hashing::new(file);
    io::copy(&mut earlier, &mut io::sink())?;
    bar.set_position(start);
    let (mut rest, mut output) =
        (earlier.then(bar.wrap_read(rest).take(layer.bytes - start)), BufWriter::with_capacity(BUFFER_BYTES, file));
    if start + io::copy(&mut rest, &mut output)? < layer.bytes {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, format!("{} is cut short", layer.blob)));
    }
    output.flush()?;
    rest.finish()
}

/// Such an archive gives no digest of a layer as it is stored. That of its content is checked when it is unpacked.
fn from_docker_archive(store: &Store, files: &Files, tag: Option<&str>) -> io::Result<Image> {
    let saved = Saved::find(files, tag)?;
    let bytes = files.document(&saved.config)?;
    let (digest, configuration) = (Digest::of(&bytes), parse::<Configuration>(&bytes, "configuration")?);
    if let Some(known) = store.image(&digest)? {
        return Ok(known);
    }
    let unread = saved.layers.iter().map(|_| (digest.clone(), 0)).collect();
    let mut image = Image::new(digest, configuration, unread)?;
    let partial = store.blob(&image.digest).with_extension("partial");
    let _turn = Store::take_turn(&partial)?;
    for (layer, name) in image.layers.iter_mut().zip(&saved.layers) {
        let (mut member, mut file) = (Hashing::new(files.open(name, 0)?), File::create(&partial)?);
        store.check_room(member.reader.limit())?;
        layer.bytes = io::copy(&mut member, &mut file).inspect_err(|_| _ = fs::remove_file(&partial))?;
        layer.blob = member.finish()?;
        Store::publish(&file, &partial, &store.blob(&layer.blob))?;
    }
    Ok(image)
}
