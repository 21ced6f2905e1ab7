//! Counts with their rates. RabbitMQ writes each as two fields: `ack` and `ack_details.rate`.
//!
//! While a rate is not known, its details are left out whole: RabbitMQ's clients allow for that, but not all of them
//! for details with no `rate`.

use crate::management::rates::Rated;

objects! {
    /// How fast a count changes.
    pub struct Rate {
        /// Per second.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub rate: Option<f64>,
        /// The newest first. This and the rest are there if the request names a range.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub samples: Vec<Sample>,
        /// Per second, from the oldest sample to the newest.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub avg_rate: Option<f64>,
        /// The mean of the samples.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub avg: Option<f64>,
    }

    /// A count at some time.
    pub struct Sample {
        pub sample: u64,
        /// In milliseconds since 1970.
        pub timestamp: u64,
    }
}

impl Rate {
    pub(super) fn is_empty(&self) -> bool {
        self.rate.is_none() && self.samples.is_empty()
    }

    fn set_samples(&mut self, samples: Vec<Sample>) {
        if let [newest, .., oldest] = &samples[..] {
            let seconds = (newest.timestamp - oldest.timestamp) as f64 / 1000.0;
            self.avg_rate = Some((newest.sample as f64 - oldest.sample as f64) / seconds);
            self.avg = Some(samples.iter().map(|it| it.sample as f64).sum::<f64>() / samples.len() as f64);
        }
        self.samples = samples;
    }
}

impl From<Rated> for Rate {
    fn from(rated: Rated) -> Rate {
        // Adding zero turns -0.0 into 0.0.
        Rate { rate: rated.rate.map(|rate| (rate * 10.0).round() / 10.0 + 0.0), ..Rate::default() }
    }
}

/// Counts whose details can show a history.
pub(in crate::management) trait Sampled: Sized {
    /// Adds what each count was at some times, in milliseconds. The newest come first.
    fn with_samples(self, history: &[(u64, Self)]) -> Self;
}

/// Declares a struct with both fields for each count, and a method of the count's name that sets them.
macro_rules! counts {
    ($($(#[$doc:meta])* $name:ident { $($count:ident $details:ident,)* } $({ $($more:tt)* })?)*) => {$(
        objects! {
            $(#[$doc])*
            pub struct $name {
                $(
                    pub $count: u64,
                    #[serde(skip_serializing_if = "Rate::is_empty")]
                    pub $details: Rate,
                )*
                $($($more)*)?
            }
        }

        impl $name {$(
            pub(in crate::management) fn $count(self, rated: Rated) -> $name {
                $name { $count: rated.count, $details: rated.into(), ..self }
            }
        )*}

        impl Sampled for $name {
            fn with_samples(mut self, history: &[(u64, $name)]) -> $name {
                $(self.$details.set_samples(
                    history.iter().map(|(at_ms, then)| Sample { sample: then.$count, timestamp: *at_ms }).collect(),
                );)*
                self
            }
        }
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
        forward_in forward_in_details,
        forward_out forward_out_details,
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
