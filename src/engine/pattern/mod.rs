//! The regular expressions of policies and permissions: PCRE on the bytes of a name, as in RabbitMQ.

mod pcre;

use std::ops::RangeInclusive;
use std::sync::Arc;

use fancy_regex::{BytesMode, Regex, RegexBuilder};

use super::allowance::{Claim, DECLARATIONS};
use crate::error::Error;

const MAX_PATTERN_BYTES: usize = 4096;
/// The most steps that a pattern with look-around or back-references may take for one name.
const MAX_BACKTRACKS: usize = 100_000;
/// An expression is compiled under the first of these limits on its automaton, as powers of two, that it fits.
/// That is the only way to learn its size.
const SIZE_LIMITS: RangeInclusive<u32> = 10..=24;
/// The most that an automaton may remember between matches.
const CACHE_BYTES: usize = 16 << 10;
/// Roughly the memory of the smallest automaton in use, and what each byte of an expression's text adds.
const AUTOMATON_BYTES: usize = 10 << 10;
const BYTES_PER_BYTE: usize = 64;

/// An expression that matches anywhere in a name, unless it is anchored. Look-ahead works, as
/// patterns such as `^(?!amq\.)` are common.
#[derive(Clone)]
pub struct Pattern {
    text: Arc<str>,
    /// `None` matches everything.
    regex: Option<Arc<(Regex, Claim)>>,
}

impl Pattern {
    /// Compiles `text` as PCRE on bytes: `\w` and `\d` are ASCII, and `.` is one byte. An expression
    /// that needs Unicode, such as `\p{L}`, matches on characters.
    pub fn new(text: &str) -> Result<Pattern, Error> {
        Pattern::compile(text, || {
            build(&pcre::translate(text), BytesMode::Ascii).or_else(|_| build(text, BytesMode::Unicode))
        })
    }

    /// Compiles `text` in Rust's dialect, on characters, for a policy of [`Dialect::Leveret01`].
    ///
    /// [`Dialect::Leveret01`]: super::topology::Dialect::Leveret01
    pub fn on_characters(text: &str) -> Result<Pattern, Error> {
        Pattern::compile(text, || build(text, BytesMode::Unicode))
    }

    fn compile(text: &str, build: impl FnOnce() -> Result<(Regex, Claim), String>) -> Result<Pattern, Error> {
        if text.len() > MAX_PATTERN_BYTES {
            return Err(Error::invalid(format!("a pattern is longer than {MAX_PATTERN_BYTES} bytes")));
        }
        let regex = (!matches!(text, "" | ".*")).then(build).transpose();
        let regex =
            regex.map_err(|cause| Error::invalid(format!("invalid regular expression '{text}': {cause}")))?;
        Ok(Pattern { text: text.into(), regex: regex.map(Arc::new) })
    }

    /// The memory that it takes, which its clones share.
    pub fn weight(&self) -> usize {
        self.regex.as_deref().map_or(0, |(_, claim)| claim.bytes())
    }

    /// As it was given.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether `name` matches. Fails if finding that out takes too many steps.
    pub fn matches(&self, name: &str) -> Result<bool, Error> {
        let Some((regex, _)) = self.regex.as_deref() else { return Ok(true) };
        regex.is_match(name.as_bytes()).map_err(|_| {
            Error::invalid(format!(
                "a pattern backtracks more than {MAX_BACKTRACKS} times; simplify '{}' or shorten '{name}'",
                self.text
            ))
        })
    }
}

impl std::fmt::Debug for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pattern").field(&self.text).finish()
    }
}

fn build(text: &str, mode: BytesMode) -> Result<(Regex, Claim), String> {
    let mut builder = RegexBuilder::new(text);
    builder.bytes_mode(mode).backtrack_limit(MAX_BACKTRACKS).delegate_dfa_size_limit(CACHE_BYTES);
    // What a look-around or an atomic group holds is an automaton of its own.
    let automata =
        1 + ["(?=", "(?!", "(?<", "(?>"].map(|group| text.matches(group).count()).iter().sum::<usize>();
    let mut failure = String::new();
    for limit in SIZE_LIMITS.map(|power| 1 << power) {
        match builder.delegate_size_limit(limit).build() {
            Ok(regex) => {
                let bytes = automata * (AUTOMATON_BYTES + 2 * limit) + text.len() * BYTES_PER_BYTE;
                return Ok((regex, DECLARATIONS.claim(bytes)));
            }
            Err(cause) => failure = cause.to_string(),
        }
    }
    Err(failure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_means_what_it_does_in_pcre_on_bytes() {
        for (text, matching, other) in [
            (r"^\w{1,255}$", "orders_1", "café"),
            (r"^[\w-.]+$", "shop.my-orders", "a b"),
            (r"^[.-\d]+$", "1-2.3", "1/2"),
            (r"^\d+$", "42", "٤٢"),
            (r"^caf..$", "café", "cafe"),
            (r"^café$", "café", "cafe"),
            (r"^[é]+$", "é", "e"),
            (r"^[^a]{2}$", "é", "b"),
            (r"(?i)^CAF[A-Z]$", "cafe", "café"),
            (r"(?i)^[^a]$", "b", "A"),
            (r"\bab\b", "éab", "cab"),
            (r"^[[a]+$", "[a", "b"),
            (r"^[]a]+$", "]a", "b"),
            (r"^[a&&b]$", "&", "c"),
            (r"^[a~~b]$", "~", "c"),
            (r"^[+--]$", ",", "."),
            (r"^[[:alpha:]_-]+$", "a_B-", "a1"),
            (r"^[\W\d]+$", "é1", "a"),
            (r"^\Qa.b\E$", "a.b", "axb"),
            (r"^[\Qa-c\E]$", "-", "b"),
            (r"^\<a\>\_\-\/$", "<a>_-/", "a"),
            (r"^a\hb\H$", "a bc", "a1bc"),
            (r"^\x41\x{42}\103\0$", "ABC\0", "ABC"),
            (r"^\xC3\xA9$", "é", "Ã©"),
            (r"^{a}x{2}$", "{a}xx", "axx"),
            (r"^(?!amq\.).*", "jobs", "amq.gen"),
            (r"^(?!amq\.)\w+$", "jobs", "café"),
            (r"(?<=\.)(a)\1(?#[)$", ".aa", "aa"),
            (r"^a++b$", "aab", "b"),
            (r"^\p{L}+$", "café", "a1"),
        ] {
            let pattern = Pattern::new(text).unwrap_or_else(|error| panic!("{error}"));
            assert_eq!([matching, other].map(|name| pattern.matches(name).unwrap()), [true, false], "{text}");
        }
    }

    #[test]
    fn a_malformed_pattern_is_refused() {
        for text in ["(", "[a", "[z-a]", "a\\", "*a"] {
            assert!(
                Pattern::new(text).unwrap_err().to_string().contains("invalid regular expression"),
                "{text}"
            );
        }
    }

    #[test]
    fn a_pattern_on_characters_takes_any_letter_for_a_word_character() {
        assert!(Pattern::on_characters(r"^\w+$").unwrap().matches("café").unwrap());
    }
}
