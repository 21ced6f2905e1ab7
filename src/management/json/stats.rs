//! Counts with their rates. RabbitMQ writes each as two fields: `ack` and `ack_details.rate`.

use crate::management::rates::Rated;

objects! {
    /// How fast a count changes.
    pub struct Rate {
        /// Per second.
        pub rate: f64,
    }
}

impl From<Rated> for Rate {
    fn from(rated: Rated) -> Rate {
        // Adding zero turns -0.0 into 0.0.
        Rate { rate: (rated.rate * 10.0).round() / 10.0 + 0.0 }
    }
}

/// Declares a struct with both fields for each count, and a method of the count's name that sets them.
macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident { $($count:ident $details:ident,)* } $({ $($more:tt)* })?)*) => {$(
        objects! {
            $(#[$doc])*
            pub struct $name {
                $(pub $count: u64, pub $details: Rate,)*
                $($($more)*)?
            }
        }

        impl $name {$(
            pub(in crate::management) fn $count(self, rated: Rated) -> $name {
                $name { $count: rated.count, $details: rated.into(), ..self }
            }
        )*}
    )*};
}

counts! {
    /// What a queue, a virtual host or the broker holds. `messages` is the sum of the others.
    Depths {
        messages messages_details,
        messages_ready messages_ready_details,
        messages_unacknowledged messages_unacknowledged_details,
        messages_delayed messages_delayed_details,
    }

    /// What a queue, a virtual host or the broker has done.
    MessageStats {
        publish publish_details,
        deliver deliver_details,
        deliver_no_ack deliver_no_ack_details,
        get get_details,
        get_no_ack get_no_ack_details,
        get_empty get_empty_details,
        deliver_get deliver_get_details,
        redeliver redeliver_details,
        ack ack_details,
        dead_letter dead_letter_details,
        drop_dead_letter drop_dead_letter_details,
        drop_duplicate drop_duplicate_details,
        discard discard_details,
    } {
        /// A single queue has none.
        #[serde(flatten)]
        pub routing: Option<RoutingStats>,
    }

    /// Where published messages went. `enqueue` counts a message once for each queue.
    RoutingStats {
        drop_unroutable drop_unroutable_details,
        return_unroutable return_unroutable_details,
        enqueue enqueue_details,
    }

    /// What an exchange has done.
    ExchangeStats {
        publish_in publish_in_details,
        publish_out publish_out_details,
        drop_unroutable drop_unroutable_details,
        return_unroutable return_unroutable_details,
    }

    /// What a channel has done.
    ChannelStats {
        publish publish_details,
        confirm confirm_details,
        return_unroutable return_unroutable_details,
        deliver_get deliver_get_details,
        ack ack_details,
    }

    /// The bytes that a connection has moved.
    Octets {
        recv_oct recv_oct_details,
        send_oct send_oct_details,
    }

    /// What has come and gone since the start.
    ChurnRates {
        connection_created connection_created_details,
        connection_closed connection_closed_details,
        channel_created channel_created_details,
        channel_closed channel_closed_details,
        queue_declared queue_declared_details,
        queue_created queue_created_details,
        queue_deleted queue_deleted_details,
    }
}
