//! Working on the real checkout: what is made read-only, and what is reported.

use chock_changes::{Guard, Project, RelativePath, Repository, Risk};
use chock_policy::Origin;
use chock_policy::plan::{Class, Content};

use crate::error::Result;
use crate::root::{Root, source};

const MAX_REPORTED: usize = 20;

pub fn protect(root: &mut Root, tree: &Project, repository: Option<&Repository>) -> Result<Guard> {
    let guard = Guard::new(&tree.root)?;
    // Other worktrees are not in the sandbox, so git would take them for deleted and prune what it keeps of them.
    let worktrees = repository.and_then(|repository| repository.common_directory.join("worktrees").read_dir().ok());
    let others: Vec<_> = (worktrees.into_iter().flatten().flatten().map(|entry| entry.path()))
        .filter(|path| repository.is_some_and(|it| *path != it.git_directory) && !path.is_symlink())
        .filter_map(|path| RelativePath::within(&tree.root, &path))
        .collect();
    let is_closed_already =
        |path: &RelativePath| tree.hidden.covers(path) || others.iter().any(|it| path.starts_with(it));
    let mut put = |path: &RelativePath, content: fn(_) -> Content| {
        let path = tree.root.join(path.as_path());
        root.put(&path, content(source(&path, Class::Granted)), &Origin::named("the guard on self-running files"));
    };
    guard.pinned().iter().filter(|path| !is_closed_already(path)).for_each(|path| put(path, Content::Writable));
    let others_in_view = others.iter().filter(|path| !tree.hidden.covers(path));
    guard
        .read_only()
        .filter(|path| !is_closed_already(path))
        .chain(others_in_view)
        .for_each(|path| put(path, Content::ReadOnly));
    Ok(guard)
}

/// A note for each self-running file that has appeared or changed since the sandbox started.
pub fn report(guard: &Guard) -> Vec<String> {
    let changed = match guard.changed() {
        Ok(changed) => changed,
        Err(error) => {
            return vec![format!("new self-running files may have been missed: {}", crate::Error::from(error))];
        }
    };
    let note = |(path, risk): &(RelativePath, Option<Risk>)| match risk {
        Some(risk) => format!("check {path} before you go on: it is new or changed, and is {}", risk.reason()),
        None => format!("check {path} before you go on: it cannot be searched for self-running files"),
    };
    let rest = changed.len().checked_sub(MAX_REPORTED).filter(|&rest| rest > 0);
    let rest = rest.map(|rest| format!("{rest} more self-running files are new or changed"));
    changed.iter().take(MAX_REPORTED).map(note).chain(rest).collect()
}
