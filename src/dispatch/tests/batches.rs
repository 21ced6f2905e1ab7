//! A batch takes short cuts, and must end just as its messages would one by one.

use std::time::Duration;

use super::*;

fn publish_all(queue: &Arc<Queue>, messages: &[Message]) {
    queue.publish(messages.iter().map(|message| (0, message.clone())), Arrival::default(), None);
}

/// Everything that can be seen of a queue that is sent `most` messages at a time.
fn history(seed: u64, most: usize) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let consumer_timeout_ms = (random.u8(..5) == 0).then_some(1000);
    let queue = stored_queue(Rules { consumer_timeout_ms, ..Rules::default() }, u64::MAX);
    let window = Arc::new(SharedWindow::default());
    window.set_limit(7);
    let spec = |_| match random.u8(..7) {
        0 => ConsumerSpec { prefetch: 5, ..ConsumerSpec::default() },
        1 => ConsumerSpec { prefetch_bytes: 20, ..ConsumerSpec::default() },
        2 => ConsumerSpec { timeout_ms: Some(1000), ..ConsumerSpec::default() },
        3 => ConsumerSpec { window: Some(window.clone()), ..ConsumerSpec::default() },
        4 => ConsumerSpec { auto_ack: true, ..ConsumerSpec::default() },
        _ => ConsumerSpec::default(),
    };
    let mut consumers: Vec<_> = (0..seed % 3).map(spec).map(|spec| subscribe_as(&queue, spec)).collect();
    let mut seen = Vec::new();
    for _ in 0..3 {
        let count = random.usize(..400);
        let message = |number: usize| match (Message::builder(number.to_string()), random.u8(..30)) {
            (builder, 0) => builder.persistent(true).build().unwrap(),
            (builder, 1) => builder.expiration(Duration::from_secs(60)).build().unwrap(),
            (builder, _) => builder.persistent(false).build().unwrap(),
        };
        (0..count).map(message).collect::<Vec<_>>().chunks(most).for_each(|batch| publish_all(&queue, batch));
        let Stats { ready, unacked, totals, .. } = stats(&queue);
        seen.push(format!("{ready:?} {unacked} {totals:?}"));
        for (index, consumer) in consumers.iter_mut().enumerate() {
            let taken: Vec<Entry> = std::iter::from_fn(|| consumer.pop()).collect();
            for entry in taken {
                let marks =
                    [Flag::Stored, Flag::Tracked, Flag::Windowed, Flag::Timed].map(|flag| entry.is(flag));
                seen.push(format!("{index}: {} {:?} {marks:?}", entry.seq, entry.message.body()));
                consumer.acker().ack(entry);
            }
        }
    }
    seen
}

#[test]
fn a_batch_goes_to_the_same_consumers_with_the_same_marks_as_single_messages() {
    for seed in 0..90 {
        let (batches, singles) = (history(seed, 400), history(seed, 1));
        batches.iter().zip(&singles).for_each(|(batch, single)| assert_eq!(batch, single, "seed {seed}"));
        assert_eq!(batches.len(), singles.len(), "seed {seed}");
    }
}

#[test]
fn a_batch_is_left_to_the_store_from_the_same_point_as_single_messages() {
    let message = Message::builder(vec![0; 100_000]).persistent(false).build().unwrap();
    let [batch, singles] = [100, 1].map(|most| {
        let queue = stored_queue(Rules::default(), u64::MAX);
        vec![message.clone(); 100].chunks(most).for_each(|batch| publish_all(&queue, batch));
        (stats(&queue).ready.count, stored_bodies(&queue).len())
    });
    assert_eq!((batch, singles), ((100, 16), (100, 16)));
}
