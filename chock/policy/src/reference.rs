//! How an image is named.

use std::fmt;
use std::path::PathBuf;

use crate::{BadValue, Context};

/// The registry of a name that has none.
pub const DEFAULT_REGISTRY: &str = "docker.io";
const MAX_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reference {
    /// `version` is a tag, or a digest.
    Registry {
        host: String,
        repository: String,
        version: String,
    },
    Layout {
        directory: PathBuf,
        tag: Option<String>,
    },
    OciArchive {
        file: PathBuf,
        tag: Option<String>,
    },
    DockerArchive {
        file: PathBuf,
        tag: Option<String>,
    },
}

/// The hexadecimal part of a SHA-256 digest, if `text` is one.
pub fn digest_hex(text: &str) -> Option<&str> {
    let is_hex = |hex: &&str| hex.len() == 64 && hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    text.strip_prefix("sha256:").filter(is_hex)
}

fn is_word(text: &str, others: &str) -> bool {
    text.starts_with(|first: char| {
        first.is_ascii_alphanumeric() || first == '_' || others.contains('[') && first == '['
    }) && text.chars().all(|it| it.is_ascii_alphanumeric() || others.contains(it))
}

fn in_registry(text: &str) -> Option<Reference> {
    let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
    let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let has_host = |(first, _): &(&str, &str)| first.contains(['.', ':']) || *first == "localhost";
    let (host, path) = name.split_once('/').filter(has_host).unwrap_or((DEFAULT_REGISTRY, name));
    let host = host.to_ascii_lowercase();
    let host = if host == "index.docker.io" { DEFAULT_REGISTRY.into() } else { host };
    let is_valid = text.len() <= MAX_BYTES
        && is_word(&host, ".-:[]")
        && is_word(tag, "._-")
        && path.split('/').all(|part| is_word(part, "._-") && part == part.to_ascii_lowercase())
        && digest.is_none_or(|digest| digest_hex(digest).is_some());
    let is_official = host == DEFAULT_REGISTRY && !path.contains('/');
    let repository = if is_official { format!("library/{path}") } else { path.into() };
    is_valid.then(|| Reference::Registry { host, repository, version: digest.unwrap_or(tag).into() })
}

impl Reference {
    pub fn parse(text: &str, context: &Context) -> Result<Self, BadValue> {
        let local = |rest: &str| {
            let (path, tag) = rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag.to_owned())));
            let path = context.path(path)?;
            if path.to_string_lossy().contains(':') {
                return Err(BadValue::new(format!("{path:?} has a colon, which starts the tag"), "move the image"));
            }
            Ok((path, tag))
        };
        let text = text.trim();
        match text.split_once(':') {
            Some(("oci", rest)) => local(rest).map(|(directory, tag)| Self::Layout { directory, tag }),
            Some(("oci-archive", rest)) => local(rest).map(|(file, tag)| Self::OciArchive { file, tag }),
            Some(("docker-archive", rest)) => local(rest).map(|(file, tag)| Self::DockerArchive { file, tag }),
            _ => in_registry(text.strip_prefix("docker://").unwrap_or(text)).ok_or_else(|| {
                BadValue::new(
                    format!("{:?} is not the name of an image", &text[..text.floor_char_boundary(MAX_BYTES)]),
                    "write [HOST/]NAME[:TAG] in lower case, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE",
                )
            }),
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, path, tag) = match self {
            Self::Registry { host, repository, version } => {
                return write!(f, "{host}/{repository}{}{version}", if version.contains(':') { '@' } else { ':' });
            }
            Self::Layout { directory, tag } => ("oci", directory, tag),
            Self::OciArchive { file, tag } => ("oci-archive", file, tag),
            Self::DockerArchive { file, tag } => ("docker-archive", file, tag),
        };
        write!(f, "{kind}:{}", path.display())?;
        tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Reference, BadValue> {
        Reference::parse(text, &Context { home: None, directory: "/here".into() })
    }

    #[test]
    fn a_name_is_completed_as_docker_does_and_parses_back() {
        let pinned = format!("registry.test/a@sha256:{}", "0".repeat(64));
        for (typed, whole) in [
            ("debian", "docker.io/library/debian:latest"),
            (" docker://ada/tool:1.2\n", "docker.io/ada/tool:1.2"),
            ("localhost:5000/a/b", "localhost:5000/a/b:latest"),
            ("[::1]:5000/a:v1", "[::1]:5000/a:v1"),
            (&pinned.replace('@', ":v1@"), &pinned),
            ("oci:../layout:v1", "oci:/layout:v1"),
            ("docker-archive:a.tar:tool:v1", "docker-archive:/here/a.tar:tool:v1"),
        ] {
            assert_eq!(parse(typed).unwrap().to_string(), whole);
            assert_eq!(parse(whole).unwrap(), parse(typed).unwrap());
        }
        for bad in ["", "Debian", "a/../b", "a:", "a b", "a@sha256:12", "https://registry.test/a", "a?x=1", "oci:"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
