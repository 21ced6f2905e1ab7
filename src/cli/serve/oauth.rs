//! The settings whose names start with `oauth_`.

use std::collections::BTreeMap;

use super::catalog::ALL;
use super::sources::{RawValue, Sources};
use crate::error::{Error, ErrorKind};
use crate::oauth::{Config, Issuer, Key, Reading};

/// `None` if no such setting is given.
pub(super) fn read(sources: &Sources) -> Result<Option<Config>, Error> {
    let text = |name: &str| sources.get(name).map(|given| given.text.clone());
    let Some(audience) = text("oauth_audience") else {
        let unused =
            ALL.iter().filter(|it| it.name.starts_with("oauth_")).find_map(|it| sources.get(it.name));
        return unused
            .map_or(Ok(None), |unused| Err(Error::invalid(format!("{unused} needs --oauth-audience"))));
    };
    let list = |name: &str| text(name).map(|text| words(&text, ',')).unwrap_or_default();
    let reading = Reading {
        user_claims: list("oauth_username_claims"),
        scope_claims: list("oauth_scope_claims"),
        // A setting cannot be empty, so none is written as in RabbitMQ's file.
        scope_prefix: match text("oauth_scope_prefix") {
            Some(prefix) => {
                if prefix == "''" {
                    String::new()
                } else {
                    prefix
                }
            }
            None => format!("{audience}."),
        },
        aliases: sources
            .parse("oauth_scope_aliases", "like 'admin=SCOPE SCOPE; reader=SCOPE'", aliases)?
            .unwrap_or_default(),
    };
    let keys =
        sources.path("oauth_key_file").map(|path| Key::read_all(&path)).transpose()?.unwrap_or_default();
    let issuer = issuer(sources, !keys.is_empty())?;
    Ok(Some(Config { audience, issuer_name: text("oauth_issuer"), keys, issuer, reading }))
}

fn issuer(sources: &Sources, has_keys: bool) -> Result<Option<Issuer>, Error> {
    let authorities = sources.path("oauth_ca_file");
    let blame = |given: &RawValue, cause: Error| Error::new(cause.kind(), format!("{given}: {cause}"));
    match (sources.get("oauth_jwks_url"), sources.get("oauth_issuer"), sources.get("oauth_ca_file")) {
        (Some(url), ..) => {
            Issuer::with_keys_at(&url.text, authorities.as_deref()).map(Some).map_err(|it| blame(url, it))
        }
        (None, _, Some(unused)) if has_keys => {
            Err(Error::invalid(format!("{unused} needs --oauth-jwks-url")))
        }
        (None, ..) if has_keys => Ok(None),
        (None, Some(name), _) => {
            Issuer::named(&name.text, authorities.as_deref()).map(Some).map_err(|it| blame(name, it))
        }
        (None, None, _) => Err(Error::new(
            ErrorKind::InvalidInput,
            "OAuth needs the issuer's keys; add --oauth-issuer URL, --oauth-jwks-url URL or --oauth-key-file FILE",
        )),
    }
}

fn words(text: &str, separator: char) -> Vec<String> {
    text.split(separator).map(str::trim).filter(|word| !word.is_empty()).map(String::from).collect()
}

fn aliases(text: &str) -> Option<BTreeMap<String, Vec<String>>> {
    let alias =
        |entry: &String| entry.split_once('=').map(|(name, scopes)| (name.trim().into(), words(scopes, ' ')));
    words(text, ';').iter().map(alias).collect()
}
