//! Errors that say where a policy is wrong and how to mend it.

use std::fmt;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use crate::inert::inert;
use crate::origin::{Origin, Place};

/// A value that does not parse, before it is known where it was written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {remedy}")]
pub struct BadValue {
    pub cause: String,
    pub remedy: String,
}

impl BadValue {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }

    pub fn at(self, origin: &Origin) -> Error {
        Error { fault: self, origin: origin.clone() }
    }
}

/// A fault in a policy. It displays with the file, the line and the remedy.
#[derive(Clone, Debug)]
pub struct Error {
    fault: BadValue,
    origin: Origin,
}

impl Error {
    pub fn cause(&self) -> &str {
        &self.fault.cause
    }

    pub fn remedy(&self) -> &str {
        &self.fault.remedy
    }
}

impl std::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Place::File { file, span, .. } = &self.origin.0 else {
            return f.write_str(&inert(&format!("{}: {}", self.origin, self.fault)));
        };
        let path = file.path.to_string_lossy();
        let excerpt = Snippet::source(&file.text).path(&path).annotation(AnnotationKind::Primary.span(span.clone()));
        let report = Level::ERROR
            .no_name()
            .primary_title(self.cause())
            .element(excerpt)
            .element(Level::HELP.message(self.remedy()));
        f.write_str(&inert(&Renderer::plain().render(&[report])))
    }
}
