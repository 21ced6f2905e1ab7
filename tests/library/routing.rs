//! Exchanges and bindings.

use leveret::{Binding, Exchange, ExchangeKind, Overflow, Table};

use crate::*;

/// An exchange with a queue for each binding, named `0`, `1` and so on.
fn bound<const N: usize>(
    kind: ExchangeKind,
    bindings: [impl Into<Binding>; N],
) -> (Engine, Exchange, [Queue; N]) {
    let engine = new_engine();
    let exchange = engine.exchange("events", kind).declare().unwrap();
    let queues = std::array::from_fn(|index| engine.queue(index.to_string()).declare().unwrap());
    queues
        .iter()
        .zip(bindings)
        .for_each(|(queue, binding): (&Queue, _)| exchange.bind(queue, binding).unwrap());
    (engine, exchange, queues)
}

fn depths<const N: usize>(queues: &[Queue; N]) -> [u64; N] {
    queues.each_ref().map(|queue| queue.counts().unwrap().ready)
}

#[test]
fn each_kind_of_exchange_reads_the_key_in_its_own_way() -> Test {
    for (kind, expected) in [
        (ExchangeKind::Direct, [1, 0, 0]),
        (ExchangeKind::Topic, [1, 1, 0]),
        (ExchangeKind::Fanout, [1, 1, 1]),
    ] {
        let (_, events, queues) = bound(kind, ["a.b.c", "a.*.c.#", "z"]);

        let reached = events.publish("a.b.c", "event")?;

        assert_eq!((depths(&queues), reached as u64), (expected, expected.iter().sum()));
        let event = fetch(&queues[0]);
        assert_eq!((event.exchange(), &*event.routing_key()), ("events", "a.b.c"));
    }
    Ok(())
}

#[test]
fn a_headers_exchange_matches_all_or_any() -> Test {
    let wanted = Table::new().with("format", "pdf").with("pages", 1);
    let (_, events, queues) = bound(
        ExchangeKind::Headers,
        [Binding::all_headers(wanted.clone()), Binding::any_header(wanted.clone())],
    );
    let pdf = || Message::builder("").header("format", "pdf");

    events.publish("", pdf().build()?)?;
    events.publish("", pdf().header("pages", 1).build()?)?;
    assert_eq!(depths(&queues), [1, 2]);

    events.unbind(&queues[1], Binding::any_header(wanted))?;
    assert_eq!(events.publish("", pdf().build()?)?, 0);
    Ok(())
}

#[test]
fn a_loop_of_exchanges_delivers_once_and_an_internal_one_takes_no_publish() -> Test {
    let (engine, events, [queue]) = bound(ExchangeKind::Fanout, [""]);
    let inner = engine.exchange("inner", ExchangeKind::Fanout).internal(true).declare()?;
    let behind = engine.queue("behind").declare()?;
    events.bind(&inner, "")?;
    inner.bind(&events, "")?;
    inner.bind(&queue, "")?;
    inner.bind(&behind, "")?;

    assert_eq!(events.publish("", "event")?, 2);

    assert_eq!(depths(&[queue, behind]), [1, 1]);
    assert_eq!(kind(inner.publish("", "event")), ErrorKind::AccessRefused);
    events.unbind(&inner, "")?;
    assert_eq!(events.publish("", "event")?, 1);
    Ok(())
}

#[test]
fn what_matches_nothing_goes_to_the_alternate_or_is_confirmed_and_dropped() -> Test {
    let (engine, strays, [queue]) = bound(ExchangeKind::Fanout, [""]);
    let picky = engine.exchange("picky", ExchangeKind::Direct).alternate(strays.name()).declare()?;

    picky.publish_confirmed("unknown", "stray").wait()?;
    assert_eq!(drain(&queue), ["stray"]);

    strays.delete()?;
    let receipt = picky.publish_confirmed("unknown", "lost");
    assert_eq!(receipt.queue_count(), 0);
    assert_eq!(kind(receipt.wait()), ErrorKind::NotFound);
    Ok(())
}

#[test]
fn copies_follow_cc_and_bcc_and_nobody_sees_the_blind_ones() -> Test {
    let (_, events, queues) = bound(ExchangeKind::Direct, ["to", "copy", "blind", "other"]);

    events.publish("to", Message::builder("").cc(["copy"]).bcc(["blind"]).build()?)?;

    assert_eq!(depths(&queues), [1, 1, 1, 0]);
    let headers = fetch(&queues[2]).message().headers();
    assert!(headers.get("CC").is_some() && headers.get("BCC").is_none());
    Ok(())
}

#[test]
fn the_default_exchange_finds_a_queue_by_name_and_takes_no_binding() -> Test {
    let engine = new_engine();
    let (replies, by_name) = (engine.queue("replies").declare()?, engine.find_exchange("")?);

    by_name.publish("replies", "pong")?;

    assert_eq!(drain(&replies), ["pong"]);
    assert_eq!(kind(by_name.bind(&replies, "key")), ErrorKind::AccessRefused);
    assert_eq!(kind(by_name.publish(&"k".repeat(256), "pong")), ErrorKind::InvalidInput);
    Ok(())
}

#[test]
fn a_message_that_is_published_again_loses_its_old_address() -> Test {
    let (_, events, [first, second]) = bound(ExchangeKind::Direct, ["key", "other"]);
    events.publish("key", Message::builder("event").message_id("42").build()?)?;

    second.publish(fetch(&first).message().clone())?;

    let again = &second.peek(0, 1)?[0];
    assert_eq!(
        (again.exchange(), &*again.routing_key(), again.message().message_id()),
        ("", "1", Some("42"))
    );
    Ok(())
}

#[test]
fn one_full_queue_is_named_and_the_others_still_get_their_copy() -> Test {
    let (engine, events, queues) = bound(ExchangeKind::Fanout, [""]);
    events.bind(&engine.queue("tiny").max_length(0).overflow(Overflow::RejectPublish).declare()?, "")?;

    for outcome in [events.publish("", "event").map(drop), events.publish_confirmed("", "event").wait()] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::QueueFull && error.to_string().contains("'tiny'"), "{error}");
    }

    assert_eq!(depths(&queues), [2]);
    Ok(())
}

#[test]
fn an_exchange_handle_names_one_incarnation() -> Test {
    let (engine, old, [queue]) = bound(ExchangeKind::Fanout, [""]);
    assert_eq!(kind(old.delete_if_unused()), ErrorKind::Conflict);
    assert_eq!(kind(engine.exchange("events", ExchangeKind::Topic).declare()), ErrorKind::Conflict);

    old.delete()?;
    let new = engine.exchange("events", ExchangeKind::Topic).auto_delete(true).declare()?;

    assert_eq!(
        [kind(old.publish("", "")), kind(old.bind(&queue, "")), kind(old.delete())],
        [ErrorKind::Deleted; 3]
    );
    new.bind(&queue, "#")?;
    queue.delete()?;
    assert_eq!(kind(engine.find_exchange("events")), ErrorKind::NotFound);
    Ok(())
}
