//! Messages, tables and errors as values.

use std::error::Error as _;

use leveret::{Bytes, Table, TraceContext, Value};

use crate::*;

#[test]
fn any_u64_survives_a_header() -> Test {
    for number in [0, i64::MAX.unsigned_abs(), u64::MAX] {
        let message = Message::builder("").header("id", number).build()?;
        assert_eq!(message.header("id").as_ref().and_then(Value::as_u64), Some(number));
    }
    assert_eq!((Value::from(-1).as_u64(), Value::from("7").as_u64()), (None, None));
    Ok(())
}

#[test]
fn messages_are_equal_by_content_and_a_header_can_be_dropped() -> Test {
    let with =
        |names: &[&str]| names.iter().fold(Message::builder("body"), |it, name| it.header(*name, 1)).build();

    assert_eq!(with(&["a", "b"])?, Message::builder(with(&["b"])?).header("a", 1).build()?);
    assert_ne!(with(&["a"])?, with(&["b"])?);
    assert_eq!(Message::builder(with(&["a", "b"])?).remove_header("a").build()?, with(&["b"])?);
    assert_eq!(Message::builder(with(&["a"])?).remove_header("a").build()?, Message::from("body"));
    Ok(())
}

#[test]
fn a_table_can_be_iterated_by_reference_and_by_value() {
    let table = Table::new().with("b", 2).with("a", 1);

    assert_eq!(Vec::from_iter(&table), [("a", &Value::from(1)), ("b", &Value::from(2))]);
    assert_eq!(Table::from_iter(table.clone()), table);
}

#[test]
fn a_large_body_comes_out_as_bytes_without_a_copy() {
    for message in [Message::from(Bytes::from(vec![7; 5000])), Message::from(&[7; 5000][..])] {
        assert_eq!(message.body_bytes().as_ptr(), message.body().as_ptr());
    }
    assert_eq!(Message::from("small").body_bytes(), "small");
}

#[test]
fn an_error_of_the_system_is_the_source() {
    let file = tempfile::NamedTempFile::new().unwrap();

    let error = Engine::open(file.path().join("data")).unwrap_err();

    assert!(error.source().is_some_and(|source| source.is::<std::io::Error>()), "{error:?}");
}

#[test]
fn a_malformed_traceparent_is_refused() {
    let (trace, parent) = ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7");
    assert!(TraceContext::parse(&format!("01-{trace}-{parent}-01-more")).is_ok());
    for text in [
        String::new(),
        format!("00-{trace}-{parent}"),
        format!("00-{trace}-{parent}-01-more"),
        format!("ff-{trace}-{parent}-01"),
        format!("00-{}-{parent}-01", "0".repeat(32)),
        format!("00-{}-{parent}-01", "é".repeat(16)),
    ] {
        assert_eq!(kind(TraceContext::parse(&text)), ErrorKind::InvalidInput, "{text}");
    }
}
