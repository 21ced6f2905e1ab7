//! Reads the management API's JSON into types.
//!
//! The commands also talk to RabbitMQ, which writes a value that it does not know yet as `null`, `""`,
//! `"unknown"` or `[]`, whatever the field's type. One such field must not hide all the others.

use serde::de::DeserializeOwned;
use serde_json::Value as Json;

/// `json` as a `T`, whose fields all have defaults. A field that does not fit its type gets its default.
pub(crate) fn typed<T: DeserializeOwned + Default>(json: &Json) -> T {
    let fitting_fields = || {
        let fits = |(name, value): &(&String, &Json)| {
            T::deserialize(Json::from_iter([(*name, (*value).clone())])).is_ok()
        };
        let fields = json.as_object()?.iter().filter(fits).map(|(name, value)| (name, value.clone()));
        T::deserialize(Json::from_iter(fields)).ok()
    };
    T::deserialize(json).ok().or_else(fitting_fields).unwrap_or_default()
}

/// The items of a list, each as it came and as a `T`. Anything other than a list has none.
pub(crate) fn items<T: DeserializeOwned + Default>(list: &Json) -> impl Iterator<Item = (&Json, T)> {
    list.as_array().into_iter().flatten().map(|item| (item, typed(item)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::management::json::{Node, Queue};

    #[test]
    fn a_field_that_rabbitmq_does_not_know_yet_leaves_the_others_readable() {
        let node: Node = typed(&json!({ "disk_free": "unknown", "mem_used": 7, "gc_num": 1 }));
        assert_eq!((node.disk_free, node.mem_used), (0, 7));
        let queue: Queue = typed(
            &json!({ "name": "jobs", "consumers": "", "consumer_capacity": null, "messages_ready": 3 }),
        );
        assert_eq!((&*queue.name, queue.consumers, queue.messages_ready), ("jobs", 0, 3));
    }
}
