//! A virtual host's limits on connections and queues.

use super::Vhost;
use crate::engine::events::Event;
use crate::engine::limits::{Limit, Limits};
use crate::engine::record::{self, Entries, LIMITS};
use crate::engine::topology::editor::Editor;
use crate::error::Error;
use crate::message::Table;

impl Vhost {
    /// Its limits.
    pub fn limits(&self) -> Limits {
        **self.limits.load()
    }

    /// How many queues count against its limit.
    pub fn queue_count(&self) -> u64 {
        self.edit(|editor| editor.visible_queue_count())
    }

    /// Changes its limits. What is over a new limit stays.
    pub async fn edit_limits(&self, edit: impl FnOnce(Limits) -> Limits) -> Result<(), Error> {
        self.try_edit(|editor| {
            let limits = edit(self.limits());
            if limits != self.limits() {
                let fields = Table::new().with("limits", record::nested(&limits.to_table()));
                self.journal.record(vec![record::put(self.id, LIMITS, &[], &fields)]);
                self.limits.store(limits);
                let kind =
                    if limits == Limits::default() { "vhost.limits.cleared" } else { "vhost.limits.set" };
                editor.note(Event::new(kind).named(&self.name).with("limits", limits.to_table()));
            }
            Ok(())
        })?;
        self.journal.sync_if(true).await
    }

    pub(super) fn check_queue_limit(&self, editor: &Editor<'_>, name: &str) -> Result<(), Error> {
        match self.limits().get(Limit::Queues) {
            Some(most) if editor.visible_queue_count() >= most => Err(Error::invalid(format!(
                "cannot declare queue '{name}': queue limit in vhost '{}' ({most}) is reached",
                self.name
            ))),
            _ => Ok(()),
        }
    }

    pub(in crate::engine) fn restore_limits(&self, entries: &Entries) -> Result<(), Error> {
        record::all(entries, LIMITS).try_for_each(|stored| {
            stored?.table("limits").map(|table| self.limits.store(Limits::from_table(&table)))
        })
    }
}
