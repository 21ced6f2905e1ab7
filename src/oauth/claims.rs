//! From a token's claims to a user, tags and rights.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::Claims;
use super::scope::Scope;
use crate::engine::access::{Right, Token};

/// Where in a token the user and the scopes are.
pub struct Reading {
    /// Claims that may name the user. They are tried before `sub` and `client_id`.
    pub user_claims: Vec<String>,
    /// Claims that hold scopes, beside `scope`. A dot leads into an object.
    pub scope_claims: Vec<String>,
    /// What the scopes for this broker start with.
    pub scope_prefix: String,
    /// The scopes that each of the issuer's own words stands for.
    pub aliases: BTreeMap<String, Vec<String>>,
}

/// What one token allows.
#[derive(Debug)]
pub(super) struct Grant {
    user: String,
    tags: Vec<String>,
    scopes: Vec<Scope>,
    expires_at_us: u64,
}

impl Reading {
    /// `None` if the claims name no user.
    pub(super) fn grant(&self, claims: &Claims) -> Option<Grant> {
        let mut names = self.user_claims.iter().map(String::as_str).chain(["sub", "client_id"]);
        let user = names.find_map(|name| claims.get(name)?.as_str().filter(|user| !user.is_empty()))?;
        let mut words = Vec::new();
        for path in self.scope_claims.iter().map(String::as_str).chain(["scope"]) {
            find_words(claims, path, &mut words);
        }
        let aliased = words.iter().filter_map(|word| self.aliases.get(*word)).flatten().map(String::as_str);
        let mut own: Vec<&str> = words
            .iter()
            .copied()
            .chain(aliased)
            .filter_map(|word| word.strip_prefix(&self.scope_prefix))
            .collect();
        own.sort_unstable();
        own.dedup();
        Some(Grant {
            user: user.into(),
            tags: own.iter().filter_map(|scope| scope.strip_prefix("tag:")).map(String::from).collect(),
            scopes: own.iter().filter_map(|scope| Scope::parse(scope, claims)).collect(),
            expires_at_us: claims
                .get("exp")
                .and_then(Json::as_f64)
                .map_or(0, |seconds| (seconds * 1e6) as u64),
        })
    }
}

/// Adds the words at `path` in `object` to `found`. A claim's own name may have dots too, as a URL does.
fn find_words<'a>(object: &'a Claims, path: &str, found: &mut Vec<&'a str>) {
    for (name, value) in object {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if name == path {
            found.extend(items.iter().filter_map(Json::as_str).flat_map(str::split_whitespace));
        } else if let Some(rest) = path.strip_prefix(name).and_then(|rest| rest.strip_prefix('.')) {
            items.iter().filter_map(Json::as_object).for_each(|inner| find_words(inner, rest, found));
        }
    }
}

impl Token for Grant {
    fn user(&self) -> &str {
        &self.user
    }

    fn tags(&self) -> &[String] {
        &self.tags
    }

    fn expires_at_us(&self) -> u64 {
        self.expires_at_us
    }

    fn may_enter(&self, vhost: &str) -> bool {
        self.scopes.iter().any(|scope| scope.covers_vhost(vhost))
    }

    fn allows(&self, vhost: &str, right: Right, name: &str) -> bool {
        self.scopes.iter().any(|scope| scope.covers(vhost, right, name))
    }

    fn pattern(&self, vhost: &str, right: Right) -> String {
        Vec::from_iter(self.scopes.iter().filter_map(|scope| scope.expression(vhost, right))).join("|")
    }

    fn allows_key(&self, vhost: &str, right: Right, exchange: &str, key: &str) -> bool {
        self.scopes.iter().any(|scope| scope.covers(vhost, right, exchange) && scope.covers_key(vhost, key))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn scopes_come_from_every_named_claim_and_through_aliases_but_only_with_the_prefix() {
        let reading = Reading {
            user_claims: vec!["email".into(), "login".into()],
            scope_claims: ["realm.roles", "https://a.example/rights", "authorization.permissions.scopes"]
                .map(String::from)
                .into(),
            scope_prefix: "mq.".into(),
            aliases: [("ops".into(), vec!["mq.tag:alias".into()])].into(),
        };
        let claims = json!({
            "sub": "17", "login": "ana", "scope": "openid mq.tag:scope other.tag:no tag:no",
            "realm": { "roles": ["ops"] }, "https://a.example/rights": "mq.tag:url", "roles": ["mq.tag:no"],
            "authorization": { "permissions": [{ "scopes": ["mq.tag:nested", "mq.tag:scope"] }] },
        });
        let grant = reading.grant(claims.as_object().unwrap()).unwrap();
        assert_eq!((&*grant.user, grant.tags.join(" ")), ("ana", "alias nested scope url".into()));
        assert!(reading.grant(json!({ "sub": "" }).as_object().unwrap()).is_none());
    }
}
