//! Standard output and error: results, error messages, progress bars and Ctrl-C.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::error::{Error, ErrorKind};

/// How often long work should update its bar and look for an interrupt.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// The cause of a failed [`print`] when nobody reads standard output any more, as after `| head`.
#[derive(Debug)]
struct ReaderGone;

impl Display for ReaderGone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("its reader has gone")
    }
}

impl std::error::Error for ReaderGone {}

/// Writes a line of results. Unlike `println!`, it does not panic when the reader has gone.
pub(super) fn print(line: impl Display) -> Result<(), Error> {
    let attempt: &str = "cannot write to standard output";
    writeln!(io::stdout(), "{line}").map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Error::caused_by(ErrorKind::Io, attempt, Box::new(ReaderGone)),
        _ => Error::io(attempt, &cause),
    })
}

/// Writes `value` as one line of JSON.
pub(super) fn print_json(value: &impl Serialize) -> Result<(), Error> {
    print(to_json(value))
}

/// `value` as one line of JSON.
pub(super) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the commands' types have only string keys")
}

/// Says why a command failed. That its reader has seen enough is no news to the user, and is left unsaid.
pub(super) fn report(failure: &Error) {
    if !std::error::Error::source(failure).is_some_and(|cause| cause.is::<ReaderGone>()) {
        print_error(failure);
    }
}

pub(super) fn print_error(failure: &impl Display) {
    // If this fails there is nowhere left to say so.
    _ = writeln!(io::stderr(), "error: {}", one_line(&failure.to_string()));
}

/// Untrusted text with its control characters replaced by spaces, to fit one line of a terminal.
pub(super) fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// A name or a body, with its control characters spelt out so that a terminal does not obey them.
pub(super) fn escaped(text: &str) -> String {
    let spell =
        |letter: char| if letter.is_control() { letter.escape_debug().to_string() } else { letter.into() };
    text.chars().map(spell).collect()
}

/// A bar on standard error, if that is a terminal. It is wiped when dropped.
pub(super) fn progress_bar(label: String, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} [{bar:24}] {percent:>3}% {wide_msg}")
        .unwrap_or_else(|_| ProgressStyle::default_bar())
        .progress_chars("=> ");
    ProgressBar::new(length).with_style(style).with_prefix(label).with_finish(ProgressFinish::AndClear)
}

/// Like [`progress_bar`], for work whose length is not known.
pub(super) fn spinner(label: String) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {prefix} [{elapsed}] {wide_msg}")
        .unwrap_or_else(|_| ProgressStyle::default_spinner())
        .tick_chars("|/-\\ ");
    let spinner =
        ProgressBar::new_spinner().with_style(style).with_prefix(label).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(TICK);
    spinner
}

/// Whether the user has asked to stop. `Interrupt::default()` is never raised, which suits tests.
#[derive(Clone, Default)]
pub(super) struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on the first SIGINT or SIGTERM only raises the flag, and a second ends the process.
    pub(super) fn catch() -> Result<Interrupt, Error> {
        let raised = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, raised.clone())
                .and_then(|_| signal_hook::flag::register(signal, raised.clone()))
                .map_err(|cause| Error::io("cannot catch signals", &cause))?;
        }
        Ok(Interrupt(raised))
    }

    /// Fails with [`ErrorKind::Cancelled`] once the flag is raised.
    pub(super) fn check(&self) -> Result<(), Error> {
        // The flag guards no other data.
        if self.0.load(Ordering::Relaxed) {
            Err(Error::new(ErrorKind::Cancelled, "interrupted"))
        } else {
            Ok(())
        }
    }
}
