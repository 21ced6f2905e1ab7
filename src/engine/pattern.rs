//! The regular expressions of policies and permissions.

use std::sync::Arc;

use fancy_regex::{Regex, RegexBuilder};

use crate::error::Error;

const MAX_PATTERN_BYTES: usize = 4096;
/// A pattern with look-around that needs more steps than this for a name does not match it.
const MAX_BACKTRACKS: usize = 100_000;

/// An expression that matches anywhere in a name, unless it is anchored. Look-ahead works, as
/// patterns such as `^(?!amq\.)` are common.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: Arc<str>,
    /// `None` matches everything.
    regex: Option<Arc<Regex>>,
}

impl Pattern {
    /// Compiles `text`.
    pub fn new(text: &str) -> Result<Pattern, Error> {
        if text.len() > MAX_PATTERN_BYTES {
            return Err(Error::invalid(format!("a pattern is longer than {MAX_PATTERN_BYTES} bytes")));
        }
        let compile = || RegexBuilder::new(text).backtrack_limit(MAX_BACKTRACKS).build().map(Arc::new);
        let regex = (!matches!(text, "" | ".*")).then(compile).transpose();
        let regex =
            regex.map_err(|cause| Error::invalid(format!("invalid regular expression '{text}': {cause}")))?;
        Ok(Pattern { text: text.into(), regex })
    }

    /// As it was given.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether `name` matches.
    pub fn matches(&self, name: &str) -> bool {
        self.regex.as_ref().is_none_or(|regex| regex.is_match(name).unwrap_or(false))
    }
}
