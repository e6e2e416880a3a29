//! The files that git obeys in and around a project: its configuration, all that this includes, and the commands named there.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::config::Config;
use super::ignored::expand;
use super::{Repository, read_host_file};

/// As deep as git follows includes.
const MAX_INCLUDE_DEPTH: usize = 10;
/// Of all configuration together, and of all lists of submodules. In place, a sandbox can write some of either.
const MAX_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub(crate) struct Obeyed {
    /// As they are spelt. They need not exist.
    pub(crate) paths: BTreeSet<PathBuf>,
    /// Canonical.
    pub(crate) git_directories: BTreeSet<PathBuf>,
    bytes_read: u64,
}

impl Obeyed {
    /// For the checkouts at and above `project`, those `within` it, and the submodules that they have in it.
    pub(crate) fn find(project: &Path, within: impl Iterator<Item = PathBuf>) -> Self {
        Self::under(&shared_files(|name| std::env::var_os(name)), project, within)
    }

    fn under(shared_files: &[PathBuf], project: &Path, within: impl Iterator<Item = PathBuf>) -> Self {
        let mut obeyed = Self::default();
        let shared_commands = obeyed.read(shared_files);
        let mut pending: VecDeque<_> = project.ancestors().map(Path::to_owned).chain(within).collect();
        let (mut seen, mut listed_bytes) = (BTreeSet::new(), 0);
        while let Some(top) = pending.pop_front() {
            let Some(repository) = Repository::claimed_by(&top).filter(|_| seen.insert(top.clone())) else { continue };
            let commands = obeyed.read(&repository.config_files());
            obeyed.paths.extend(commands.iter().chain(&shared_commands).map(|command| expand(&top, command)));
            obeyed.paths.insert(repository.common_directory.join("hooks"));
            obeyed.git_directories.insert(repository.git_directory);
            let Some(modules) = load(&top.join(".gitmodules"), &mut listed_bytes) else { continue };
            let tops =
                modules.values("submodule", "path").into_iter().filter_map(|it| top.join(it).canonicalize().ok());
            pending.extend(tops.filter(|top| top.starts_with(project)));
        }
        // Another repository runs these too, so the project need not be one.
        obeyed.paths.extend(shared_commands.iter().map(|it| expand("".as_ref(), it)).filter(|it| it.is_absolute()));
        obeyed
    }

    /// Notes these files and what they include, on any condition. Returns the paths of the commands that they name.
    fn read(&mut self, files: &[PathBuf]) -> BTreeSet<String> {
        let mut pending: VecDeque<_> = files.iter().map(|file| (file.clone(), 0)).collect();
        let (mut seen, mut commands) = (BTreeSet::new(), BTreeSet::new());
        while let Some((file, depth)) = pending.pop_front() {
            self.paths.insert(file.clone());
            let Some(config) = load(&file, &mut self.bytes_read) else { continue };
            commands.extend(config.values("core", "hookspath").into_iter().filter(|it| !it.is_empty()));
            commands.extend(config.values("core", "fsmonitor").into_iter().filter(|it| it.contains('/')));
            // An include starts beside the file as it was named, even if that is a link.
            let Some(directory) = file.parent().filter(|_| depth < MAX_INCLUDE_DEPTH) else { continue };
            for path in ["include", "includeif"].into_iter().flat_map(|section| config.values(section, "path")) {
                let included = expand(directory, &path);
                if !path.is_empty() && seen.insert(included.clone()) {
                    pending.push_back((included, depth + 1));
                }
            }
        }
        commands
    }
}

fn load(file: &Path, bytes_read: &mut u64) -> Option<Config> {
    let file = file.canonicalize().ok()?;
    *bytes_read = bytes_read.checked_add(file.metadata().ok()?.len()).filter(|total| *total <= MAX_BYTES)?;
    Some(Config::new(&read_host_file(&file)?))
}

/// The system's and the user's files. The usual ones count beside those of the variables, which the next shell may lack.
fn shared_files(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let named = ["GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL"].map(|name| variable(name).map(PathBuf::from));
    let xdg = variable("XDG_CONFIG_HOME").map(|directory| Path::new(&directory).join("git/config"));
    let usual = ["/etc/gitconfig", "~/.gitconfig", "~/.config/git/config"].map(|path| expand("".as_ref(), path));
    named.into_iter().chain([xdg]).flatten().chain(usual).filter(|file| file.is_absolute()).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_files_of_the_system_and_the_user_are_all_read() {
        let files = shared_files(|name| Some(format!("/{name}").into()));
        for file in ["/etc/gitconfig", "/XDG_CONFIG_HOME/git/config", "/GIT_CONFIG_GLOBAL", "/GIT_CONFIG_SYSTEM"] {
            assert!(files.contains(&file.into()), "{file}");
        }
    }

    #[test]
    fn the_includes_of_a_shared_file_are_followed_and_a_loop_ends() {
        let top = tempfile::tempdir().unwrap();
        let at = |path: &str| top.path().canonicalize().unwrap().join(path);
        ["p/.git", "more"].into_iter().for_each(|path| fs::create_dir_all(at(path)).unwrap());
        for (file, content) in [
            ("p/.git/HEAD", ""),
            ("user", "[include]\npath = more/one"),
            ("more/one", "[includeIf \"gitdir:/\"]\npath = two\npath = ../more/one"),
            ("more/two", "[core]\nhooksPath = tools/hooks\nhooksPath ="),
        ] {
            fs::write(at(file), content).unwrap();
        }
        let paths = Obeyed::under(&[at("user")], &at("p"), std::iter::empty()).paths;
        assert!(paths.contains(&at("p/tools/hooks")) && !paths.contains(&at("p")), "{paths:?}");
    }
}
