//! Telling the user how far a pull is, on standard error.

use std::io::{IsTerminal, Write};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    #[default]
    Silent,
    /// A bar on a terminal, and otherwise a line for each step.
    Shown,
}

impl Progress {
    /// For a step that takes so many bytes. It ends when the result is dropped.
    pub fn begin(self, step: &str, bytes: u64) -> ProgressBar {
        if self == Self::Silent {
            return ProgressBar::hidden();
        }
        if !std::io::stderr().is_terminal() {
            _ = writeln!(std::io::stderr(), "chock: {step} ({})", HumanBytes(bytes));
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}");
        let bar = ProgressBar::new(bytes).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let bar = bar.with_message(step.to_owned()).with_finish(ProgressFinish::AndClear);
        bar.tick();
        bar
    }
}
