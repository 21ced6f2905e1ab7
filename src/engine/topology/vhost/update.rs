//! Giving a queue that exists other arguments.

use std::sync::Arc;

use super::Vhost;
use crate::engine::topology::arguments::{Arguments, CHANGEABLE};
use crate::engine::topology::queue::{self, Caller, Declared, QueueSpec};
use crate::error::Error;
use crate::queue::Storage;

impl Vhost {
    /// Gives the queue called `name`, if there is one, those arguments of `spec` that a policy could change too.
    /// It fails, and changes nothing, if `spec` differs in anything else.
    pub async fn update_queue(&self, name: &str, spec: &QueueSpec, caller: Caller) -> Result<(), Error> {
        let title = self.title("queue", name);
        let arguments = Arguments { table: &spec.arguments, owner: &title };
        arguments.check()?;
        let queue = self.try_edit(|_| {
            let Ok(old) = self.find_queue(name) else { return Ok(None) };
            old.check_caller(caller)?;
            let mut kept = old.spec.clone();
            for argument in CHANGEABLE {
                match spec.arguments.get(argument) {
                    Some(value) => kept.arguments.insert(*argument, value.clone()),
                    None => kept.arguments.remove(argument),
                };
            }
            let new = Declared::new(Arc::clone(&old.queue), kept, old.owner, old.kind);
            new.check_same(spec, arguments.queue_type()?.unwrap_or(old.kind), &title)?;
            if new.spec.arguments != old.spec.arguments {
                queue::rules(&arguments, old.kind, spec.auto_delete)?;
                arguments.check_declaration(old.kind)?;
                self.policies.rules_of(name, &new.spec, new.kind, &title)?;
                if new.queue.storage == Storage::Durable {
                    self.journal.record(vec![new.record(&self.name)]);
                }
                self.directory.insert_queue(&new);
            }
            Ok(Some(Arc::clone(&new.queue)))
        })?;
        let Some(queue) = queue else { return Ok(()) };
        // Worked out anew after each change, in case a policy or another update came meanwhile.
        while let Some(now) = self.find_queue(name).ok().filter(|now| now.queue == queue) {
            let rules = self.policies.rules_of(name, &now.spec, now.kind, &title)?;
            if rules == *queue.rules() || queue.set_rules(rules).await.is_err() {
                break;
            }
        }
        self.journal.sync_if(queue.storage == Storage::Durable).await
    }
}
