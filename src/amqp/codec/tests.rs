use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::message::{NO_PROPERTIES, TableBytes};

fn encoded(method: Method<'_>) -> Vec<u8> {
    let mut out = Vec::new();
    method.encode(7, &mut out);
    out
}

fn frames(mut input: &[u8]) -> Vec<Frame<'_>> {
    let mut all = Vec::new();
    while let Some((frame, used)) = Frame::parse(input, usize::MAX).unwrap() {
        all.push(frame);
        input = &input[used..];
    }
    assert!(input.is_empty());
    all
}

#[test]
fn methods_have_the_bytes_that_the_specification_gives() {
    let cases: [(Method<'_>, &[u8]); 6] = [
        (
            Method::BasicPublish { exchange: b"", routing_key: b"jobs", mandatory: false, immediate: true },
            b"\0\x3c\0\x28\0\0\0\x04jobs\x02",
        ),
        (
            Method::BasicDeliver {
                consumer_tag: b"c",
                delivery_tag: 258,
                redelivered: true,
                exchange: b"e",
                routing_key: b"k",
            },
            b"\0\x3c\0\x3c\x01c\0\0\0\0\0\0\x01\x02\x01\x01e\x01k",
        ),
        (Method::BasicAck { delivery_tag: 1, multiple: true }, b"\0\x3c\0\x50\0\0\0\0\0\0\0\x01\x01"),
        (
            Method::QueueDeclare {
                queue: b"q",
                passive: false,
                durable: true,
                exclusive: false,
                auto_delete: false,
                no_wait: true,
                arguments: TableBytes(b"\x01aV"),
            },
            b"\0\x32\0\x0a\0\0\x01q\x12\0\0\0\x03\x01aV",
        ),
        (Method::ConnectionOpen { virtual_host: b"/" }, b"\0\x0a\0\x28\x01/\0\0"),
        (Method::ChannelOpenOk, b"\0\x14\0\x0b\0\0\0\0"),
    ];
    for (method, payload) in cases {
        let frame = [&[1, 0, 7, 0, 0, 0, payload.len() as u8], payload, &[0xCE]].concat();
        assert_eq!(encoded(method), frame, "{method:?}");
        assert_eq!(Method::parse(payload), Ok(method));
    }
}

#[test]
fn every_method_reads_back_and_refuses_a_byte_more_or_less() {
    let (mut random, mut names) = (Rng::with_seed(1), BTreeSet::new());
    for (class_id, method_id) in (0..=90_u8).flat_map(|class| (0..=120_u8).map(move |id| (class, id))) {
        if let Err(FrameError::UnknownMethod { .. }) = Method::parse(&[0, class_id, 0, method_id]) {
            continue;
        }
        for round in 0..2000 {
            let mut payload = vec![0, class_id, 0, method_id];
            let bytes: &[u8] = if round < 20 { &[0] } else { &[0, 0, 0, 0, 0, 1, 2, 21] };
            payload.extend((0..round % 20).map(|_| bytes[random.usize(..bytes.len())]));
            let Ok(method) = Method::parse(&payload) else { continue };
            assert_eq!(method.ids(), (class_id.into(), method_id.into()));
            assert_eq!(Method::parse(frames(&encoded(method))[0].payload), Ok(method));
            assert!(Method::parse(&payload[..payload.len() - 1]).is_err(), "{method:?}");
            assert!(Method::parse(&[&payload[..], &[0]].concat()).is_err(), "{method:?}");
            names.insert(method.name());
        }
    }
    assert_eq!(names.len(), 66);
}

#[test]
fn part_of_a_frame_asks_for_more() {
    let bytes = encoded(Method::BasicAck { delivery_tag: 1, multiple: false });
    assert!((0..bytes.len()).all(|cut| Frame::parse(&bytes[..cut], MIN_FRAME_BYTES) == Ok(None)));
}

#[test]
fn a_bad_kind_or_length_is_refused_before_the_payload_comes() {
    assert_eq!(Frame::parse(b"\x09\0\0\0\0\0\x10", 4096), Err(FrameError::UnknownKind(9)));
    assert_eq!(Frame::parse(b"\x03\0\0\0\0\x10\0", 4096), Ok(None));
    assert_eq!(
        Frame::parse(b"\x03\0\0\0\0\x10\x01", 4096),
        Err(FrameError::TooLarge { payload_bytes: 4097, frame_max: 4096 })
    );
}

#[test]
fn a_wrong_end_mark_is_a_frame_error() {
    let mut bytes = Vec::new();
    put_heartbeat(&mut bytes);
    assert_eq!(bytes, b"\x08\0\0\0\0\0\0\xce");
    bytes[7] = 0;
    assert_eq!(Frame::parse(&bytes, 4096).unwrap_err().reply_code().code(), 501);
}

#[test]
fn a_body_is_split_into_frames_that_fit() {
    for (length, pieces) in [(0, 0), (1, 1), (4088, 1), (4089, 2), (3 * 4088, 3)] {
        let body: Vec<u8> = (0..length).map(|at| at as u8).collect();
        for properties in [NO_PROPERTIES, b"\x10\0\x02"] {
            let mut out = Vec::new();
            put_content(&mut out, 3, properties, &body, 4096);
            let all = frames(&out);
            let header = ContentHeader { class_id: 60, body_bytes: length, properties };
            assert_eq!((ContentHeader::parse(all[0].payload), all.len()), (Ok(header), 1 + pieces));
            assert!(all.iter().all(|frame| frame.channel == 3 && frame.payload.len() <= 4088));
            assert_eq!(all[1..].iter().flat_map(|frame| frame.payload.to_vec()).collect::<Vec<_>>(), body);
        }
    }
}

#[test]
fn a_broken_table_is_refused_in_a_method_and_in_a_header() {
    let refused = Method::parse(b"\0\x32\0\x0a\0\0\x01q\0\0\0\0\x03\x01a?").unwrap_err();
    assert_eq!(refused.ids(), (50, 10));
    assert!(refused.to_string().contains("unknown type"), "{refused}");
    assert!(ContentHeader::parse(b"\0\x3c\0\0\0\0\0\0\0\0\0\0\x20\0\0\0\0\x03\x01aV").is_ok());
    assert!(ContentHeader::parse(b"\0\x3c\0\0\0\0\0\0\0\0\0\0\x20\0\0\0\0\x03\x01a?").is_err());
}

#[test]
fn a_long_reply_text_is_cut_between_characters() {
    let text = format!("a{}", "é".repeat(200));
    let bytes = encoded(Method::ConnectionBlocked { reason: text.as_bytes() });
    let Ok(Method::ConnectionBlocked { reason }) = Method::parse(frames(&bytes)[0].payload) else { panic!() };
    assert_eq!(str::from_utf8(reason).unwrap(), format!("a{}...", "é".repeat(125)));
}

#[test]
fn printing_a_method_shows_no_password() {
    assert_eq!(format!("{:?}", Method::ConnectionSecureOk { response: b"secret" }), "connection.secure-ok");
}

#[test]
fn only_hard_errors_close_the_connection() {
    assert!(ReplyCode::ConnectionForced.closes_connection() && ReplyCode::NotAllowed.closes_connection());
    assert!(!ReplyCode::NotFound.closes_connection() && !ReplyCode::NoRoute.closes_connection());
    assert_eq!((ReplyCode::NotFound.code(), ReplyCode::NotFound.name()), (404, "NOT_FOUND"));
}
