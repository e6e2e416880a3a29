//! Splits a plan between the monitor, which mounts the host's files as numbered shares, and the guest, which puts them
//! in place. Root in the guest can reach any share whole, so whatever narrows one is repeated on the monitor's side.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use chock_confine::users;
use chock_policy::plan::{Class, Content, Ids, Node, Plan, Scratch, Source};
use chock_policy::user::ID_COUNT;
use chock_vmm::ImageOwners;
use chock_wire::changes::REPOSITORY_LAYER;
use chock_wire::{GUEST_KEPT, GUEST_LAYER, GUEST_RESERVE, GUEST_SCRATCH, GUEST_SHARES};
use serde::{Deserialize, Serialize};

use crate::policy::UnpackedImage;
use crate::root::source;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub writable: bool,
    /// Whether the host may change it while the guest runs.
    pub live: bool,
    /// Whether the guest puts an overlay on it.
    pub is_lower: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Shares {
    pub list: Vec<Share>,
    /// The monitor's root. Share `i` is `/i`.
    pub nodes: Vec<Node>,
    /// Files in that root whose content the guest never gets.
    pub withheld: Vec<PathBuf>,
    /// The number of the share for [later grants](super::later_grants).
    pub reserve: Option<usize>,
    pub image: Option<ImageOwners>,
    /// The shares of which each fork has its own copy.
    pub copied: Vec<usize>,
}

impl Shares {
    /// `directory` is the sandbox's own.
    pub fn note_copied(&mut self, directory: &Path) {
        let own =
            self.nodes.iter().filter(|node| node.content.source().is_some_and(|it| it.path.starts_with(directory)));
        self.copied = own.filter_map(|node| node.target.to_str()?.strip_prefix('/')?.parse().ok()).collect();
    }

    /// For a plan that has been split, and that has this image as its root.
    pub fn add_image(&mut self, plan: &mut Plan, image: &UnpackedImage) {
        let share = self.list.len();
        self.list.push(Share { writable: false, live: false, is_lower: true });
        for tree in &image.layers {
            self.nodes.push(Node {
                target: format!("/{share}").into(),
                content: Content::ReadOnly(source(tree, Class::System)),
            });
        }
        let in_guest = |&[uid, gid, mode]: &[u32; 3]| {
            let ids = users::to_keeper(Ids { uid: uid % ID_COUNT, gid: gid % ID_COUNT }, image.account.ids, plan.ids);
            [ids.uid, ids.gid, mode & 0o7777]
        };
        self.image = Some(ImageOwners { share, table: image.owners.iter().map(in_guest).collect() });
        if let Some(Node { content: Content::Image { layers, .. }, .. }) = plan.nodes.first_mut() {
            *layers = vec![Path::new(GUEST_SHARES).join(share.to_string())];
        }
    }

    /// For a plan that has been split.
    pub fn add_reserve(&mut self, plan: &mut Plan) {
        let number = self.list.len();
        self.reserve = Some(number);
        self.list.push(Share { writable: true, live: true, is_lower: false });
        // This makes the share a directory of the monitor's read-only root.
        self.nodes.push(Node { target: format!("/{number}/empty").into(), content: Content::File(Vec::new()) });
        let content = Content::Reserve(Path::new(GUEST_SHARES).join(number.to_string()));
        plan.nodes.push(Node { target: GUEST_RESERVE.into(), content });
    }
}

/// Rewrites `plan` for the guest, and returns the monitor's part.
pub fn split(plan: &mut Plan) -> Shares {
    let mut shares = Shares::default();
    let mut by_target: HashMap<PathBuf, (PathBuf, bool)> = HashMap::new();
    for Node { target, content } in &mut plan.nodes {
        let is_home = matches!(content, Content::Home(_));
        let writable = is_home || matches!(content, Content::Writable(_));
        for (above, (share, above_is_writable)) in
            target.ancestors().filter_map(|above| Some((above, by_target.get(above)?)))
        {
            let narrowed = match content.source() {
                _ if *content == Content::Mask => Content::Mask,
                Some(source) if *above_is_writable && source.path == *target => mount_of(source, writable),
                _ => continue,
            };
            shares
                .nodes
                .push(Node { target: share.join(target.strip_prefix(above).unwrap_or(target)), content: narrowed });
        }
        if let Content::Overlay { layer: Some(layer), .. } = content {
            let within = layer.ends_with(REPOSITORY_LAYER).then_some(REPOSITORY_LAYER);
            *layer = [GUEST_LAYER].into_iter().chain(within).collect();
        }
        if let Content::Overlay { pinned: Some(pinned), .. } = content {
            // Nothing changes it while the guest runs.
            let number = shares.list.len().to_string();
            shares.list.push(Share { writable: false, live: false, is_lower: true });
            shares.nodes.push(Node { target: Path::new("/").join(&number), content: mount_of(pinned, false) });
            pinned.path = Path::new(GUEST_SHARES).join(number);
        }
        let is_base = matches!(content, Content::Base(_));
        let is_lower = is_base || matches!(content, Content::Overlay { .. });
        let Some(source) = content.source_mut() else { continue };
        let number = shares.list.len().to_string();
        let share = Path::new("/").join(&number);
        shares.list.push(Share { writable, live: is_home || source.class == Class::Granted, is_lower });
        shares.nodes.push(Node { target: share.clone(), content: mount_of(source, writable) });
        // These two hold files of Chock's own, not the host's at that path, so no other node narrows them.
        if !is_home && !is_base {
            by_target.insert(target.clone(), (share, writable));
        }
        source.path = Path::new(GUEST_SHARES).join(number);
    }
    let in_share = |path: &PathBuf| {
        let (above, (share, _)) = path.ancestors().find_map(|above| by_target.get_key_value(above))?;
        Some(share.iter().chain(path.strip_prefix(above).ok()?).collect::<PathBuf>())
    };
    shares.withheld = plan.withheld.iter().filter_map(in_share).collect();
    let in_guest = |path: &PathBuf| Path::new(GUEST_SHARES).iter().chain(path.iter().skip(1)).collect();
    plan.withheld = shares.withheld.iter().map(in_guest).collect();
    if let Some(kept) = &mut plan.kept {
        *kept = GUEST_KEPT.into();
    }
    plan.scratch = Scratch::GuestDisk(GUEST_SCRATCH.into());
    shares
}

fn mount_of(source: &Source, writable: bool) -> Content {
    if writable { Content::Writable(source.clone()) } else { Content::ReadOnly(source.clone()) }
}

#[cfg(test)]
mod tests {
    use chock_policy::plan::{Cap, Limits};

    use super::*;

    #[test]
    fn what_narrows_a_share_holds_on_the_monitor_s_side() {
        let granted = |path: &str| source(path, Class::Granted);
        let node = |target: &str, content| Node { target: target.into(), content };
        let cap = Cap { value: 1, required: false };
        let mut plan = Plan {
            ids: Ids { uid: 1, gid: 1 },
            nodes: vec![
                node("/src", Content::Writable(granted("/src"))),
                node(
                    "/src/app",
                    Content::Overlay {
                        lower: granted("/src/app"),
                        layer: Some("/state".into()),
                        cover: Vec::new(),
                        pinned: None,
                    },
                ),
                node("/src/app/.env", Content::Mask),
            ],
            withheld: vec!["/src/app/alias".into(), "/src/other".into()],
            scratch: Scratch::HostMemory { bytes: 1 },
            limits: Limits { memory_bytes: cap, pids: cap, cpu_thousandths: None, open_files: cap, file_bytes: cap },
            debug: false,
            shares_processes: false,
            kept: None,
            user: None,
            inherited: Vec::new(),
        };
        let expected = [
            node("/0", Content::Writable(granted("/src"))),
            node("/0/app", Content::ReadOnly(granted("/src/app"))),
            node("/1", Content::ReadOnly(granted("/src/app"))),
            node("/1/.env", Content::Mask),
            node("/0/app/.env", Content::Mask),
        ];
        let shares = split(&mut plan);
        assert_eq!(shares.nodes, expected);
        assert_eq!(shares.withheld, ["/1/alias", "/0/other"].map(PathBuf::from));
        assert_eq!(plan.withheld, ["/shares/1/alias", "/shares/0/other"].map(PathBuf::from));
        assert_eq!(
            plan.nodes[1].content,
            Content::Overlay {
                lower: granted("/shares/1"),
                layer: Some(GUEST_LAYER.into()),
                cover: Vec::new(),
                pinned: None
            }
        );
    }
}
