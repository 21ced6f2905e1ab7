//! Definitions: users, virtual hosts and topology in RabbitMQ's JSON. The API reads and writes single
//! objects in the same form. Nothing here needs HTTP or a runtime.

mod import;
mod plan;
pub(super) mod read;
pub(super) mod unsupported;
pub(super) mod write;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

pub(super) use import::import;
use serde_json::{Value as Json, json};

use super::fields::merged;
use super::{RABBITMQ_VERSION, VERSION};
use crate::engine::Core;
use crate::engine::topology::{Destination, Vhost};
use crate::error::Error;
use crate::sync::block_on;

/// The largest file of definitions.
pub const MAX_DEFINITIONS_BYTES: usize = 128 << 20;

/// A list in an export, and what one virtual host puts in it.
type Section = (&'static str, fn(&Vhost) -> Vec<Json>);

/// What an import did.
#[derive(Debug, Default)]
pub struct Report {
    /// How many objects were made, replaced or found to be there already.
    pub imported: usize,
    /// A sentence for each thing that could not be honoured. Each is logged too.
    pub skipped: Vec<String>,
}

/// Imports the file at `path`, and waits until that is on disk.
pub fn import_file(core: &Core, path: &Path) -> Result<Report, Error> {
    let mut text: Vec<u8> = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_DEFINITIONS_BYTES as u64 + 1).read_to_end(&mut text))
        .map_err(|cause| Error::io(format_args!("cannot read {}", path.display()), &cause))?;
    let imported = match text.len() {
        0..=MAX_DEFINITIONS_BYTES => block_on(import(core, &text, None, None)),
        _ => Err(Error::invalid(format!("definitions are limited to {} MiB", MAX_DEFINITIONS_BYTES >> 20))),
    };
    imported.map_err(|error| Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// Imports `text`, and waits until that is on disk.
pub fn import_text(core: &Core, text: &str) -> Result<Report, Error> {
    block_on(import(core, text.as_bytes(), None, None))
}

/// The definitions of everything, or of `only` one virtual host, whose name is then left out.
pub(super) fn export(core: &Core, only: Option<Arc<Vhost>>) -> Json {
    let vhosts = only.clone().map_or_else(|| core.vhosts.all(), |vhost| vec![vhost]);
    let mut all = json!({
        "rabbit_version": RABBITMQ_VERSION,
        "rabbitmq_version": RABBITMQ_VERSION,
        "product_name": "Leveret",
        "product_version": VERSION,
        "rabbitmq_definition_format": if only.is_some() { "single_virtual_host" } else { "cluster" },
        "parameters": [],
    });
    let users = core.access.users();
    all = merged(
        all,
        match &only {
            Some(vhost) => {
                json!({ "original_vhost_name": &*vhost.name, "metadata": write::vhost(vhost)["metadata"] })
            }
            None => json!({
                "users": users.iter().map(|user| write::user(user)).collect::<Json>(),
                "vhosts": vhosts.iter().map(|vhost| write::vhost(vhost)).collect::<Json>(),
                "permissions": write::permissions(&users, &vhosts),
                "topic_permissions": [],
                "global_parameters": [],
            }),
        },
    );
    let sections: [Section; 4] =
        [("policies", write::policies), ("queues", queues), ("exchanges", exchanges), ("bindings", bindings)];
    for (section, of) in sections {
        let mut items: Vec<Json> = vhosts.iter().flat_map(|vhost| of(vhost)).collect();
        if only.is_some() {
            items
                .iter_mut()
                .filter_map(Json::as_object_mut)
                .for_each(|item| drop(item.shift_remove("vhost")));
        }
        all[section] = items.into();
    }
    all
}

/// A queue that belongs to a connection, or whose name the broker chose, cannot be declared again.
fn is_exported(vhost: &Vhost, queue: &str) -> bool {
    !queue.starts_with("amq.") && vhost.find_queue(queue).is_ok_and(|declared| !declared.spec.exclusive)
}

fn queues(vhost: &Vhost) -> Vec<Json> {
    vhost
        .queues()
        .iter()
        .filter(|it| is_exported(vhost, &it.queue.name))
        .map(|it| write::queue(vhost, it))
        .collect()
}

fn exchanges(vhost: &Vhost) -> Vec<Json> {
    let own = vhost.exchanges().into_iter().filter(|it| !(it.name.is_empty() || it.name.starts_with("amq.")));
    own.map(|exchange| write::exchange(vhost, &exchange)).collect()
}

fn bindings(vhost: &Vhost) -> Vec<Json> {
    let all =
        vhost.exchanges().into_iter().flat_map(|exchange| write::in_order(vhost.bindings_from(&exchange)));
    let kept = all.filter(|binding| match &binding.destination {
        Destination::Queue(queue) => is_exported(vhost, &queue.name),
        Destination::Exchange(_) => true,
    });
    kept.map(|binding| write::binding(vhost, &binding)).collect()
}
