//! Finds what a user who exists would gain by an import.

use crate::engine::access::{Permission, Right, User};

/// The tags that give rights, each with the tags that give at least as much.
const TAGS: [(&str, &[&str]); 5] = [
    ("administrator", &[]),
    ("monitoring", &["administrator"]),
    ("policymaker", &["administrator"]),
    ("management", &["administrator", "monitoring", "policymaker"]),
    ("impersonator", &[]),
];

/// Those of `tags` that allow more than the user's own.
pub(super) fn gained_tags(user: &User, tags: &[String]) -> Vec<&'static str> {
    let is_gained = |(tag, greater): &(&str, &[&str])| {
        tags.iter().any(|new| new == tag) && !user.has_tag(tag) && !greater.iter().any(|it| user.has_tag(it))
    };
    TAGS.into_iter().filter(is_gained).map(|(tag, _)| tag).collect()
}

/// A clause for each right whose new pattern may cover a name that `old` does not.
pub(super) fn gained_rights(old: Option<&Permission>, new: &Permission) -> Vec<String> {
    let of_right = |right| gain(right, old.map_or("", |old| old.pattern(right)), new.pattern(right));
    Right::ALL.into_iter().filter_map(of_right).collect()
}

/// A clause, if the pattern `new` may cover more than `old`. Two patterns cannot be compared in general, so any
/// change counts unless it is from everything or to nothing.
pub(super) fn gain(right: Right, old: &str, new: &str) -> Option<String> {
    let is_safe = old == new || matches!(old, ".*" | "^.*" | "^.*$") || matches!(new, "" | "^$");
    (!is_safe).then(|| format!("{right} goes from '{old}' to '{new}'"))
}
