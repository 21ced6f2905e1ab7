//! One of RabbitMQ's scopes, without its prefix: `RIGHT:VHOST/NAME` or `RIGHT:VHOST/NAME/KEY`.

use percent_encoding::percent_decode_str;

use super::Claims;
use crate::engine::access::Right;

/// A scope whose variables come to more than this covers nothing, as no name is so long.
const MAX_LITERAL_BYTES: usize = 255;

/// One right to some names.
#[derive(Debug)]
pub(super) struct Scope {
    right: Right,
    vhost: Wildcard,
    name: Wildcard,
    /// For a topic exchange.
    key: Option<Wildcard>,
}

/// A pattern in percent-encoding, in which `*` is any text, `{vhost}` the virtual host's name, and `{sub}` or the like
/// the text of that claim.
#[derive(Debug)]
struct Wildcard {
    /// What stands between the stars, each cut at its `{vhost}`s.
    runs: Vec<Vec<String>>,
}

impl Scope {
    /// `None` if it is not such a scope.
    pub(super) fn parse(text: &str, claims: &Claims) -> Option<Scope> {
        let (right, patterns) = text.split_once(':')?;
        let right = Right::ALL.into_iter().find(|known| known.to_string() == right)?;
        let mut patterns = patterns.split('/').map(|pattern| Wildcard::parse(pattern, claims));
        let (vhost, name) = (patterns.next()??, patterns.next()??);
        let key = patterns.next().map_or(Some(None), |key| key.map(Some))?;
        patterns.next().is_none().then_some(Scope { right, vhost, name, key })
    }

    pub(super) fn covers_vhost(&self, vhost: &str) -> bool {
        self.vhost.matches(vhost, vhost)
    }

    pub(super) fn covers(&self, vhost: &str, right: Right, name: &str) -> bool {
        self.right == right && self.covers_vhost(vhost) && self.name.matches(name, vhost)
    }

    /// The names that it covers, as a regular expression. `None` if it is for another right or virtual host.
    pub(super) fn expression(&self, vhost: &str, right: Right) -> Option<String> {
        let escaped = |pieces: &Vec<String>| -> String {
            let with_mark =
                |letter: char| letter.is_ascii_punctuation().then_some('\\').into_iter().chain([letter]);
            pieces.join(vhost).chars().flat_map(with_mark).collect()
        };
        let is_own = self.right == right && self.covers_vhost(vhost);
        is_own.then(|| format!("^{}$", Vec::from_iter(self.name.runs.iter().map(escaped)).join(".*")))
    }

    /// As on RabbitMQ, a scope that has no pattern for keys covers none.
    pub(super) fn covers_key(&self, vhost: &str, key: &str) -> bool {
        self.key.as_ref().is_some_and(|pattern| pattern.matches(key, vhost))
    }
}

impl Wildcard {
    fn parse(text: &str, claims: &Claims) -> Option<Wildcard> {
        let run = |run: &str| run.split("{vhost}").map(|piece| literal(piece, claims)).collect();
        Some(Wildcard { runs: text.split('*').map(run).collect::<Option<_>>()? })
    }

    fn matches(&self, text: &str, vhost: &str) -> bool {
        let mut runs = self.runs.iter().map(|pieces| match &pieces[..] {
            [only] => std::borrow::Cow::from(only),
            _ => pieces.join(vhost).into(),
        });
        let Some(rest) = runs.next().and_then(|first| text.strip_prefix(&*first)) else { return false };
        let Some(last) = runs.next_back() else { return rest.is_empty() };
        let middle = rest.strip_suffix(&*last);
        middle.and_then(|middle| runs.try_fold(middle, |rest, run| Some(rest.split_once(&*run)?.1))).is_some()
    }
}

/// Decodes `text` and fills in its claims. A claim is put in as it is, so a `*` or `%` in one has no meaning.
fn literal(mut text: &str, claims: &Claims) -> Option<String> {
    let decoded = |text| percent_decode_str(text).decode_utf8().ok();
    let mut filled = String::new();
    while let Some((before, (name, after))) =
        text.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    {
        filled += &decoded(before)?;
        match claims.get(name).and_then(|claim| claim.as_str()) {
            Some(claim) if filled.len() + claim.len() <= MAX_LITERAL_BYTES => filled += claim,
            Some(_) => return None,
            None => filled.extend(["{", name, "}"]),
        }
        text = after;
    }
    Some(filled + &decoded(text)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::engine::Pattern;

    #[test]
    fn a_pattern_covers_whole_names_and_only_its_own_stars_are_wild() {
        let claims = json!({ "sub": "ana", "team": "*" });
        for (pattern, covered, other) in [
            ("jobs", "jobs", "jobs2"),
            ("a*b*a", "a-b-b-a", "a-a"),
            ("ab*ba", "abba", "aba"),
            ("*.é", ".é", "é"),
            ("%2A%2F", "*/", "a/"),
            ("{vhost}.{sub}.*", "shop.ana.1", "shop.bo.1"),
            ("{team}", "*", "any"),
            ("{missing}*", "{missing}1", "1"),
        ] {
            let scope = Scope::parse(&format!("read:sh*/{pattern}"), claims.as_object().unwrap()).unwrap();
            assert_eq!(
                [covered, other].map(|name| scope.covers("shop", Right::Read, name)),
                [true, false],
                "{pattern}"
            );
            let expression = Pattern::new(&scope.expression("shop", Right::Read).unwrap()).unwrap();
            assert_eq!(
                [covered, other].map(|name| expression.matches(name).unwrap()),
                [true, false],
                "{pattern}"
            );
            assert!(!scope.covers("/", Right::Read, covered) && !scope.covers("shop", Right::Write, covered));
        }
    }

    #[test]
    fn a_malformed_scope_gives_nothing() {
        for text in ["read:*", "read:*/*/*/*", "all:*/*", "read", "read:*/%FF", "read:*/*/%FF"] {
            assert!(Scope::parse(text, &Claims::new()).is_none(), "{text}");
        }
    }
}
