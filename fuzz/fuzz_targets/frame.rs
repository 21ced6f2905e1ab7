//! The frame parser. The first byte of the input seeds where the rest is split into reads.
//!
//! 1. However the bytes are split, they give the same frames and the same error.
//! 2. A frame encodes to exactly the bytes that it was parsed from.
//! 3. A method or content header that is encoded parses back to the same.
//! 4. Content that is split into frames fits the limit, and joins to the same body.

#![no_main]

use leveret::internals::{ContentHeader, Frame, FrameError, FrameKind, Method, put_content};

const FRAME_MAX: usize = 4096;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&seed, bytes)) = input.split_first() else { return };
    let (frames, error) = parse_in_reads(bytes, std::iter::once(bytes.len()));
    let lengths = (1..).map(|read| 1 + read * usize::from(seed) % 23);
    assert_eq!(parse_in_reads(bytes, lengths), (frames.clone(), error));

    let mut encoded = Vec::new();
    frames.iter().for_each(|frame| frame.encode(&mut encoded));
    assert!(bytes.starts_with(&encoded));

    frames.iter().for_each(|frame| check_payload(frame.channel, frame.payload, seed));
    // Mutation seldom keeps a length and an end mark in step, so the bytes are also tried bare.
    check_payload(1, bytes, seed);
});

/// The frames up to the first error, when the bytes arrive in reads of these lengths.
fn parse_in_reads(
    bytes: &[u8],
    lengths: impl Iterator<Item = usize>,
) -> (Vec<Frame<'_>>, Option<FrameError>) {
    let (mut frames, mut start, mut end) = (Vec::new(), 0, 0);
    for length in lengths {
        end = bytes.len().min(end + length);
        loop {
            match Frame::parse(&bytes[start..end], FRAME_MAX) {
                Ok(Some((frame, used))) => {
                    frames.push(frame);
                    start += used;
                }
                Ok(None) => break,
                Err(error) => return (frames, Some(error)),
            }
        }
        if end == bytes.len() {
            break;
        }
    }
    (frames, None)
}

fn check_payload(channel: u16, payload: &[u8], seed: u8) {
    if let Ok(method) = Method::parse(payload) {
        let mut out = Vec::new();
        method.encode(channel, &mut out);
        let (frame, used) = Frame::parse(&out, usize::MAX).unwrap().unwrap();
        assert_eq!((frame.kind, frame.channel, used), (FrameKind::Method, channel, out.len()));
        assert_eq!(frame.payload[..4], payload[..4]);
        assert_eq!(Method::parse(frame.payload), Ok(method));
    }
    if let Ok(header) = ContentHeader::parse(payload) {
        let mut out = Vec::new();
        header.encode(channel, &mut out);
        let (frame, _) = Frame::parse(&out, usize::MAX).unwrap().unwrap();
        assert_eq!(ContentHeader::parse(frame.payload), Ok(header));
        check_content(header.properties, &payload[..payload.len().min(FRAME_MAX / 2)], 9 + usize::from(seed));
    }
}

fn check_content(properties: &[u8], body: &[u8], frame_max: usize) {
    let mut out = Vec::new();
    put_content(&mut out, 1, properties, body, frame_max);
    let (header, mut at) = Frame::parse(&out, usize::MAX).unwrap().unwrap();
    let expected = ContentHeader { class_id: 60, body_bytes: body.len() as u64, properties };
    assert_eq!(ContentHeader::parse(header.payload), Ok(expected));
    let mut joined = Vec::new();
    while let Some((frame, used)) = Frame::parse(&out[at..], frame_max).unwrap() {
        assert!(frame.kind == FrameKind::Body && used <= frame_max && !frame.payload.is_empty());
        joined.extend_from_slice(frame.payload);
        at += used;
    }
    assert_eq!((at, &joined[..]), (out.len(), body));
}
