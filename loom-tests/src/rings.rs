//! A consumer's ring by itself. Loom also checks every access to a slot, and to a lane's own state.

use std::iter::once;
use std::sync::Arc;

use leveret::internals::concurrent::{Measure, Reader, SharedRing, Then, Wakeups, Want, Writer, ring};
use loom::sync::Notify;

use crate::explore::{assert_reached, explore, explore_interleavings, race, race3, reach, with};

/// The tens of its number name its producer.
struct Value(Arc<u32>);

impl Measure for Value {
    fn memory_bytes(&self) -> u64 {
        1
    }

    fn body_bytes(&self) -> u64 {
        1
    }
}

fn send(ring: &SharedRing<Value>, number: u32) -> bool {
    ring.send(|| Value(number.into()), false, || true).is_ok()
}

fn write(writer: &mut Writer<Value>, value: Arc<u32>) -> bool {
    writer.reserve();
    writer.refresh();
    let is_written = writer.write(&mut once(Value(value)), 1) == 1;
    writer.commit(&mut Wakeups::default());
    writer.unreserve();
    is_written
}

fn pop(reader: &mut Reader<Value>) -> Option<u32> {
    reader.pop().map(|(value, _)| *value.0)
}

/// A part that tries that many times to pop.
fn reading(mut reader: Reader<Value>, tries: usize) -> impl FnOnce() -> (Vec<u32>, Reader<Value>) {
    move || ((0..tries).filter_map(|_| pop(&mut reader)).collect(), reader)
}

fn with_the_rest((mut popped, mut reader): (Vec<u32>, Reader<Value>)) -> Vec<u32> {
    popped.extend(std::iter::from_fn(|| pop(&mut reader)));
    popped
}

#[test]
fn a_ring_hands_over_every_value_once_and_in_order() {
    for (capacity, is_direct) in [(1, false), (2, false), (1, true), (2, true)] {
        explore(2, move || {
            let (mut writer, reader) = ring(capacity, None);
            let produce = move || {
                let mut push = |next: u32| {
                    if is_direct { send(writer.ring(), next) } else { write(&mut writer, next.into()) }
                };
                (0..3).fold(0, |pushed, _| pushed + u32::from(push(pushed)))
            };
            let (pushed, read) = race(produce, reading(reader, 2));
            assert!(pushed - read.0.len() as u32 <= capacity);
            if pushed > capacity {
                reach("a second lap");
            }
            assert_eq!(with_the_rest(read), Vec::from_iter(0..pushed));
        });
        assert_reached(&["a second lap"]);
    }
}

#[test]
fn a_starved_writer_sees_the_space_or_is_resumed() {
    explore(4, || {
        let (mut writer, mut reader) = ring(1, None);
        assert!(write(&mut writer, 0.into()));
        let starve = move || {
            writer.starve(Want::Space);
            (writer.has_space(), writer)
        };
        let ((has_space, _writer), (then, _reader)) = race(starve, move || (reader.pop().unwrap().1, reader));
        assert!(has_space || then == Then::Resume);
    });
}

#[test]
fn two_senders_share_a_ring_with_its_reader() {
    explore(2, || {
        let (writer, mut reader) = ring(2, None);
        // This thread keeps the first sender's lane, so the other two share what comes after it.
        assert_eq!((send(writer.ring(), 0), pop(&mut reader)), (true, Some(0)));
        let sender = |number| with(writer.ring(), move |ring| assert!(send(&ring, number)));
        let (_, _, read) = race3(sender(10), sender(20), reading(reader, 2));
        let mut popped = with_the_rest(read);
        popped.sort_unstable();
        assert_eq!(popped, [10, 20]);
    });
}

#[test]
fn two_senders_and_the_writer_share_a_ring() {
    explore_interleavings(2, || {
        let (mut writer, mut reader) = ring(2, None);
        let sender = |number| with(writer.ring(), move |ring| send(&ring, number).then_some(number));
        let (one, other) = (sender(10), sender(20));
        let write_and_pop = move || {
            let written = write(&mut writer, 30.into()).then_some(30);
            (written, (Vec::from_iter(pop(&mut reader)), reader))
        };
        let (one, other, (written, read)) = race3(one, other, write_and_pop);
        let mut popped = with_the_rest(read);
        popped.sort_unstable();
        assert_eq!(popped, Vec::from_iter([one, other, written].into_iter().flatten()));
        reach(["none", "one", "two", "all"][popped.len()]);
    });
    assert_reached(&["one", "two", "all"]);
}

#[test]
fn a_reader_follows_the_writer_after_a_sender() {
    explore(2, || {
        let (mut writer, reader) = ring(2, None);
        let sender = with(writer.ring(), |ring| send(&ring, 10));
        let (is_sent, _, read) = race3(sender, move || write(&mut writer, 20.into()), reading(reader, 1));
        assert_eq!(with_the_rest(read).len(), 1 + usize::from(is_sent));
    });
}

/// The reader knows only of the first value. On its way to that value's lane it passes the writer's, finds
/// the record of a later commit, and looks at that slot.
#[test]
fn a_lanes_record_passes_its_values_on_to_the_reader() {
    explore(1, || {
        let (mut writer, reader) = ring(3, None);
        assert!(send(writer.ring(), 0));
        let sender = with(writer.ring(), |ring| send(&ring, 20));
        let (_, is_sent, read) =
            race3(move || assert!(write(&mut writer, 10.into())), sender, reading(reader, 1));
        assert_eq!(with_the_rest(read).len(), 2 + usize::from(is_sent));
    });
}

/// The stopped sender has written its value and found credit for it. The other needs that same credit.
#[test]
fn a_sender_that_stops_before_its_commit_holds_up_nobody() {
    explore(3, || {
        let (mut writer, mut reader) = ring(1, None);
        writer.set_max_unsettled(1);
        let (shared, go_on) = (SharedRing::clone(writer.ring()), Arc::new(Notify::new()));
        let stopping = with(&(shared.clone(), go_on.clone()), |(ring, go_on)| {
            let has_stopped = std::cell::Cell::new(false);
            let stop_once = || {
                if !has_stopped.replace(true) {
                    reach("stopped before the commit");
                    go_on.wait();
                }
                true
            };
            ring.send(|| Value(10.into()), false, stop_once).is_ok()
        });
        let other = with(&(shared, go_on), move |(ring, go_on)| {
            // Loom may end the other's wait early, and then it has the credit.
            let popped = (send(&ring, 20), pop(&mut reader));
            assert!(matches!(popped, (true, Some(20)) | (false, Some(10))), "{popped:?}");
            _ = ring.ack(1, 1);
            go_on.notify();
            (Vec::from_iter(popped.1), reader)
        });
        let (is_sent, read) = race(stopping, other);
        assert_eq!(with_the_rest(read).contains(&10), is_sent);
    });
    assert_reached(&["stopped before the commit"]);
}

#[test]
fn a_ring_drops_what_is_left_once_whichever_end_goes_last() {
    explore(4, || {
        let (value, (mut writer, mut reader)) = (Arc::new(0), ring(2, None));
        let produce = with(&value, move |value| {
            assert!(writer.ring().send(|| Value(Arc::clone(&value)), false, || true).is_ok());
            assert!(write(&mut writer, value));
        });
        race(produce, move || _ = pop(&mut reader));
        assert_eq!(Arc::strong_count(&value), 1);
    });
}
