//! What these commands share: paths of the API, and a list as a table or as JSON.

use clap::Args;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::cli::client::{Api, items, segment};
use crate::cli::columns::{Align, table};
use crate::cli::target::{Scope, explain_missing, explain_missing_vhost, scoped_path};
use crate::cli::terminal;
use crate::error::Error;
use crate::management::json::Object;

#[derive(Args)]
pub(super) struct Format {
    /// Print a list as JSON
    #[arg(long)]
    pub(super) json: bool,
}

impl Format {
    /// Prints `list`, in which `row` finds the cells under `head` for each item.
    pub(super) fn print<T: DeserializeOwned + Default, const N: usize>(
        &self,
        list: &Json,
        head: [&str; N],
        row: impl Fn(T) -> [String; N],
    ) -> Result<(), Error> {
        if self.json {
            return terminal::print_json(list);
        }
        let rows = items::<T>(list).map(|(_, item)| row(item));
        terminal::print(table([Align::Left; N], std::iter::once(head.map(String::from)).chain(rows)))
    }
}

/// `/api/`, `route`, and each of `names` as a segment.
pub(super) fn path(route: &str, names: &[&str]) -> String {
    names.iter().fold(format!("/api/{route}"), |path, name| format!("{path}/{}", segment(name)))
}

/// The list at `route`, or the part of it in the virtual host that `scope` names.
pub(super) fn list_in(scope: &Scope, route: &str) -> Result<Json, Error> {
    let (api, vhost) = scope.resolve()?;
    let list = api.get(&scoped_path(&path(route, &[]), vhost.as_deref()));
    list.map_err(|cause| explain_missing_vhost(cause, vhost.as_deref()))
}

/// Puts `body` under `route`, as `name` in the virtual host that `scope` names.
pub(super) fn put_in(scope: &Scope, route: &str, name: &str, body: &Json) -> Result<(), Error> {
    let (api, vhost) = scope.resolve_one()?;
    let put = api.put(&path(route, &[&vhost, name]), &body.to_string());
    put.map_err(|cause| explain_missing_vhost(cause, Some(&vhost)))
}

/// Deletes the `noun` called `name` in `vhost`, which lies under `route`.
pub(super) fn delete_in(api: &Api, route: &str, noun: &str, vhost: &str, name: &str) -> Result<(), Error> {
    let deleted = api.delete(&path(route, &[vhost, name]));
    deleted.map_err(|cause| explain_missing(cause, format_args!("{noun} '{name}' in vhost '{vhost}'")))
}

/// Reads an argument that is a JSON object.
pub(super) fn object(text: &str) -> Result<Object, String> {
    serde_json::from_str(text)
        .map_err(|cause| format!("it must be a JSON object such as {{\"a\": 1}}: {cause}"))
}

/// An object in a table's cell, which is empty if the object is.
pub(super) fn cell(object: &Object) -> String {
    if object.is_empty() { String::new() } else { terminal::to_json(object) }
}
