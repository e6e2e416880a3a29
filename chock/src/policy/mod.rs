//! Gathers a policy from the user's file, the project's file and the flags.

mod lineage;
mod restart;
pub(crate) mod trust;
mod typed;

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chock_common::Context as _;
use chock_oci::{Digest, Progress};
use chock_policy::user::Account;
use chock_policy::{Context, HostSize, Layer, MAX_FILE_BYTES, Origin, Setting, Sources};
use rustix::fs::OFlags;

pub(crate) use self::lineage::{Lineage, Parent};
use crate::error::Result;
use crate::home::{Home, create_private};

pub(crate) const FILE_NAME: &str = "chock.toml";

/// What a sandbox may do. Nothing is there unless it is granted.
#[derive(Clone, Debug)]
pub struct Policy {
    pub(crate) settings: chock_policy::Settings,
    pub(crate) home: Home,
    /// The project's directory, with no link in its path. An empty one of Chock's stands in for none.
    pub(crate) project: PathBuf,
    /// Where calls start. It is empty if there is no project, and then the sandbox has a directory of its own for that.
    pub(crate) directory: PathBuf,
    /// The sandbox is for one call, so it makes nothing ready for a second.
    pub(crate) has_one_call: bool,
    /// The sandbox can stop and start again, so it keeps its home directory and caches, and takes later grants.
    pub(crate) stays: bool,
    /// The `hide` patterns that only an untrusted file has.
    pub(crate) untrusted_hides: Vec<String>,
    /// The image that the sandbox rests on for life, whatever its reference comes to stand for.
    pub(crate) image_digest: Option<Digest>,
    /// That image, once a sandbox is about to start on it.
    pub(crate) image: Option<Arc<UnpackedImage>>,
    /// Whether a pull is shown.
    pub(crate) progress: Progress,
    pub(crate) lineage: Option<Lineage>,
    pub(crate) secrets: Secrets,
}

/// Variables that secrets are read from in place of this process's own.
#[derive(Clone, Default)]
pub(crate) struct Secrets(pub BTreeMap<String, String>);

impl std::fmt::Debug for Secrets {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_list().entries(self.0.keys()).finish()
    }
}

#[derive(Debug)]
pub(crate) struct UnpackedImage {
    pub described: chock_oci::Image,
    /// Topmost first. A guest has one, whose files' owners are in `owners`.
    pub layers: Vec<PathBuf>,
    pub owners: Vec<[u32; 3]>,
    pub account: Account,
}

/// What stands for the project of a sandbox that has none.
pub(crate) fn no_project(state: &Path) -> PathBuf {
    state.join("no-project")
}

/// Settings that act as the command line's flags do.
#[derive(Clone, Debug, Default)]
pub struct PolicyBuilder {
    flags: Vec<(String, OsString)>,
    file: Option<PathBuf>,
    /// What stands for the current directory.
    directory: Option<PathBuf>,
    is_for_a_client: bool,
}

impl Policy {
    /// Starts with no settings beyond those of the policy files.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }

    pub(crate) fn of_project(settings: chock_policy::Settings, home: Home, project: PathBuf) -> Self {
        Self {
            directory: start_directory(&project, &home.state),
            project,
            settings,
            home,
            has_one_call: false,
            stays: false,
            untrusted_hides: Vec::new(),
            image_digest: None,
            image: None,
            progress: Progress::Silent,
            lineage: None,
            secrets: Secrets::default(),
        }
    }

    pub(crate) fn has_project(&self) -> bool {
        self.project != no_project(&self.home.state)
    }

    /// What the secrets' placeholders come from, where a program may store one for longer than the sandbox runs.
    pub(crate) fn placeholder_seed(&self) -> Option<String> {
        let own = if self.stays { self.settings.name().map(ToString::to_string) } else { None };
        let inherited = self.lineage.as_ref().and_then(|lineage| lineage.placeholder_seed.clone());
        self.settings.home().map(ToString::to_string).or(inherited).or(own)
    }

    /// Sets a key as a flag would.
    pub(crate) fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let mut layer = Layer::default();
        layer.set(key, value, &Context { home: None, directory: self.project.clone() }, Origin::flag(key))?;
        self.settings.add(layer);
        Ok(())
    }

    /// Reads a policy that [`Self::to_stored`] wrote. No other file has a say.
    pub(crate) fn from_stored(path: &Path, home: Home) -> Result<Self> {
        let bytes = read_file(path, true).doing(format_args!("read {}", path.display()))?;
        let trusted = vec![Layer::from_file(path, &bytes, None)?];
        let settings = chock_policy::Settings::merge(Sources { trusted, host: host_size(), ..Sources::default() })?;
        let whole = Origin::named(path.display().to_string());
        let (project, origin) =
            settings.project().ok_or_else(|| whole.error("it names no project", "remove the sandbox"))?;
        let project = existing_directory(project, origin)?;
        Ok(Self::of_project(settings, home, project))
    }

    /// The text of a file that holds all of this policy.
    pub(crate) fn to_stored(&self) -> Result<String> {
        let (mut settings, mut project) = (self.settings.clone(), Layer::default());
        let context = Context { home: None, directory: self.project.clone() };
        project.set("project", ".", &context, Origin::named("the project"))?;
        settings.add(project);
        Ok(settings.to_toml())
    }

    /// What the user should hear before the sandbox starts, such as the keys of an untrusted file that were ignored.
    pub fn warnings(&self) -> Vec<String> {
        let Some(first) = self.settings.ignored().first() else { return Vec::new() };
        let mut keys: Vec<_> = self.settings.ignored().iter().map(|entry| format!("`{}`", entry.key.name)).collect();
        keys.dedup();
        vec![format!(
            "{}: ignoring {}, since a project's file can only narrow the policy; read it, then run `chock policy trust`",
            first.origin,
            keys.join(", ")
        )]
    }
}

fn host_size() -> HostSize {
    let system = rustix::system::sysinfo();
    HostSize {
        memory_bytes: system.totalram.saturating_mul(system.mem_unit.into()),
        processors: rustix::thread::sched_getaffinity(None).map_or(1, |allowed| allowed.count()),
    }
}

/// Reads one byte more than a policy may have. What the user did not name must be a regular file, reached by no link.
pub(crate) fn read_file(path: &Path, named_by_user: bool) -> io::Result<Vec<u8>> {
    let careful = if named_by_user { OFlags::empty() } else { OFlags::NOFOLLOW | OFlags::NONBLOCK };
    let file = File::options().read(true).custom_flags(careful.bits().cast_signed()).open(path).map_err(|error| {
        let is_link = error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error());
        if is_link { io::Error::other("it is a link; name it with `--policy`, if you mean it") } else { error }
    })?;
    if !named_by_user && !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn read_if_there(path: &Path, named_by_user: bool) -> Result<Option<Vec<u8>>> {
    match read_file(path, named_by_user) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => Ok(read.map(Some).doing(format_args!("read {}", path.display()))?),
    }
}

fn existing_directory(path: &Path, origin: &Origin) -> Result<PathBuf> {
    let resolved = path
        .canonicalize()
        .and_then(|path| if path.is_dir() { Ok(path) } else { Err(io::ErrorKind::NotADirectory.into()) });
    let cause = |error| format!("cannot use {} as the project: {error}", path.display());
    let resolved = resolved.map_err(|error| origin.error(cause(error), "name a directory that exists"))?;
    Context { home: None, directory: resolved }.path(".").map_err(|bad| bad.at(origin).into())
}

fn hides(layer: &Layer) -> impl Iterator<Item = String> {
    layer
        .entries()
        .iter()
        .filter(|entry| matches!(entry.setting, Setting::Hide(_)))
        .map(|entry| entry.setting.to_string())
}

/// Here, if that is in the project.
pub(crate) fn start_directory(project: &Path, state: &Path) -> PathBuf {
    if project == no_project(state) {
        return PathBuf::new();
    }
    std::env::current_dir().ok().filter(|here| here.starts_with(project)).unwrap_or_else(|| project.into())
}

impl PolicyBuilder {
    /// Sets an option by the name of its flag, such as `set("read", "/opt/data")` or `set("in-place", "true")`. A
    /// second value for a list adds to it. The value is checked by [`Self::load`].
    #[must_use]
    pub fn set(mut self, key: &str, value: impl AsRef<OsStr>) -> Self {
        self.flags.push((key.into(), value.as_ref().into()));
        self
    }

    /// For a program's request. The directory that a program happens to run in is never taken for the project.
    pub(crate) fn for_a_client_in(self, directory: Option<PathBuf>) -> Self {
        Self { directory, is_for_a_client: true, ..self }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.flags.is_empty() && self.file.is_none()
    }

    /// Takes this file, trusted, in place of the project's `chock.toml`.
    #[must_use]
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.file = Some(path.into());
        self
    }

    /// Merges the user's own policy file, the project's and these settings. The project's file can only narrow the
    /// policy until `chock policy trust` has accepted its exact content.
    ///
    /// # Errors
    /// [`Policy`](crate::ErrorKind::Policy) for an unknown key or a bad value, with where it was written.
    pub fn load(self) -> Result<Policy> {
        let home = Home::find()?;
        let here = self.directory.map_or_else(std::env::current_dir, Ok).doing("find the current directory")?;
        let parse = |path: &Path, bytes: &[u8]| Layer::from_file(path, bytes, home.user.as_deref());

        let mut sources = Sources { host: host_size(), ..Sources::default() };
        let context = Context { home: home.user.clone(), directory: here.clone() };
        for (key, value) in &self.flags {
            let origin = Origin::flag(key);
            let text = value.to_str().ok_or_else(|| origin.error(format!("{value:?} is not UTF-8"), "rename it"))?;
            sources.flags.set(key, text, &context, origin)?;
        }
        let own = home.config.join(FILE_NAME);
        sources.trusted.extend(read_if_there(&own, true)?.map(|bytes| parse(&own, &bytes)).transpose()?);

        if let Some(named) = &self.file {
            let bytes =
                read_file(&here.join(named), true).doing(format_args!("read the policy {}", named.display()))?;
            sources.trusted.push(parse(&here.join(named), &bytes)?);
        } else if !sources.flags.entries().iter().any(|entry| entry.setting == Setting::NoProject(true))
            && let named = sources.flags.project().or_else(|| sources.trusted.first()?.project())
            && (named.is_some() || !self.is_for_a_client)
        {
            let path = named.map_or_else(|| find_project(&here, &home), crate::home::resolve).join(FILE_NAME);
            if let Some(bytes) = read_if_there(&path, false)
                .or_else(|error| if path.parent().is_some_and(Path::is_dir) { Err(error) } else { Ok(None) })?
            {
                let layer = parse(&path, &bytes)?;
                if trust::is_trusted(&home, &path, &bytes) {
                    sources.trusted.push(layer);
                } else {
                    sources.untrusted = layer;
                }
            }
        }

        let trusted_hides: HashSet<_> = sources.trusted.iter().chain([&sources.flags]).flat_map(hides).collect();
        let untrusted_hides = hides(&sources.untrusted).filter(|pattern| !trusted_hides.contains(pattern)).collect();
        let settings = chock_policy::Settings::merge(sources)?;
        // Nobody means these two as a project, and an image has files of its own to work on.
        let is_nowhere = here.parent().is_none() || home.user.as_ref().is_some_and(|user| user.starts_with(&here));
        let needs_naming = self.is_for_a_client || is_nowhere && settings.image().is_some();
        let project = match settings.project() {
            named if settings.has_no_project() || named.is_none() && needs_naming => {
                create_private(&no_project(&home.state))?;
                no_project(&home.state)
            }
            Some((path, origin)) => existing_directory(path, origin)?,
            None => existing_directory(&find_project(&here, &home), &Origin::named("the current directory"))?,
        };
        Ok(Policy { untrusted_hides, ..Policy::of_project(settings, home, project) })
    }
}

/// The top of the git checkout that `here` is in, else `here`. A checkout of the whole home directory does not count.
pub(crate) fn find_project(here: &Path, home: &Home) -> PathBuf {
    use std::os::unix::fs::MetadataExt;
    let owner = here.metadata().map(|metadata| metadata.uid()).ok();
    // As for git, a marker that another user left in a shared parent such as /tmp widens nothing.
    let is_top =
        |directory: &&Path| directory.join(".git").symlink_metadata().is_ok_and(|marker| Some(marker.uid()) == owner);
    let is_too_wide = |directory: &Path| {
        directory.parent().is_none() || home.user.as_ref().is_some_and(|user| user.starts_with(directory))
    };
    here.ancestors().take_while(|directory| !is_too_wide(directory)).find(is_top).unwrap_or(here).into()
}
