use std::iter::once;
use std::sync::Arc;
use std::thread;

use super::*;

impl Measure for Arc<u64> {
    fn memory_bytes(&self) -> u64 {
        1
    }

    fn body_bytes(&self) -> u64 {
        **self
    }
}

fn pop(reader: &mut Reader<Arc<u64>>) -> Option<u64> {
    reader.pop().map(|(value, _)| *value)
}

fn until(mut is_done: impl FnMut() -> bool) {
    while !is_done() {
        thread::yield_now();
    }
}

fn write(writer: &mut Writer<Arc<u64>>, value: Arc<u64>) -> bool {
    writer.reserve();
    writer.refresh();
    let is_written = writer.write(&mut once(value), 1) == 1;
    writer.commit(&mut Wakeups::default());
    writer.unreserve();
    is_written
}

#[test]
fn a_ring_of_any_size_holds_just_that_many_lap_after_lap_through_any_lane() {
    let mut random = fastrand::Rng::with_seed(1);
    for capacity in [1, 3, 4, 5, 32, 33, 256] {
        let (mut writer, mut reader) = ring(capacity, None);
        let mut sent = 0;
        for popped in 0..3 * u64::from(capacity) {
            while if random.bool() {
                write(&mut writer, Arc::new(sent))
            } else {
                writer.ring().send(|| Arc::new(sent), false, || true).is_ok()
            } {
                sent += 1;
            }
            assert_eq!(sent - popped, u64::from(capacity));
            assert_eq!(pop(&mut reader), Some(popped));
        }
    }
}

#[test]
fn a_send_that_another_overtakes_follows_it_or_gets_its_values_back() {
    for (prefetch, expected) in [(3, vec![9, 0, 1]), (2, vec![9])] {
        let (mut writer, mut reader) = ring(4, None);
        writer.set_max_unsettled(prefetch);
        let (ring, rival) = (writer.ring(), std::cell::Cell::new(Some(Arc::new(9))));
        let let_rival_in = || rival.take().is_none_or(|value| ring.send(|| value, false, || true).is_ok());

        let unsent = ring.send_all(2, |at| Arc::new(at as _), false, let_rival_in).err().unwrap_or_default();

        assert_eq!(unsent.len(), 3 - expected.len());
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| pop(&mut reader))), expected);
    }
}

#[test]
fn a_send_spends_credit_and_fails_on_a_ring_that_is_reserved_or_closed() {
    let (mut writer, mut reader) = ring(4, None);
    writer.set_max_unsettled(1);
    let ring = SharedRing::clone(writer.ring());
    let send = || ring.send(|| Arc::new(5), false, || true).is_ok();
    assert_eq!((send(), pop(&mut reader), send()), (true, Some(5), false));
    writer.refresh();
    assert_eq!((writer.unsettled(), writer.unsettled_bytes(), writer.sent_by_others()), (1, 5, 1));
    assert_eq!(ring.ack(1, 5), Then::CarryOn);

    writer.reserve();
    assert!(!send());
    writer.unreserve();
    writer.close(&mut Wakeups::default());
    assert!(!send() && reader.is_finished());
}

#[test]
fn values_left_in_a_ring_are_dropped_once() {
    let value = Arc::new(0);
    let (mut writer, mut reader) = ring(6, None);
    for round in 0..9 {
        assert!(round % 2 == 0 || write(&mut writer, Arc::clone(&value)));
        assert!(round % 2 == 1 || writer.ring().send(|| Arc::clone(&value), false, || true).is_ok());
        if round >= 4 {
            pop(&mut reader);
        }
    }
    writer.reserve();
    assert_eq!(writer.write(&mut once(Arc::clone(&value)), 1), 1);
    drop((writer, reader));
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn a_ring_grows_lanes_and_chunks_while_another_thread_reads_it() {
    const EACH: u64 = if cfg!(miri) { 40 } else { 2000 };
    let (mut writer, mut reader) = ring(33, None);
    let ring = SharedRing::clone(writer.ring());
    thread::scope(|scope| {
        for first in [0, EACH] {
            let send = |value| until(|| ring.send(|| Arc::new(value), false, || true).is_ok());
            scope.spawn(move || (first..first + EACH).for_each(send));
        }
        scope.spawn(|| (2 * EACH..3 * EACH).for_each(|value| until(|| write(&mut writer, Arc::new(value)))));
        let popped = std::iter::repeat_with(|| pop(&mut reader).ok_or_else(thread::yield_now)).flatten();
        let mut popped: Vec<u64> = popped.take(3 * EACH as usize).collect();
        popped.sort_by_key(|value| value / EACH);
        assert_eq!(popped, Vec::from_iter(0..3 * EACH));
    });
}
