//! `basic.deliver` with its content, written in one go, as it is most of what a broker sends.

use smallvec::SmallVec;

use super::content::{BASIC_CLASS, ContentHeader, put_body};
use super::frame::{FRAME_END, FrameKind, HEAD_BYTES, head};
use crate::sync::{append, overwrite};

const METHOD_IDS: [u8; 4] = [0, 60, 0, 60];
/// The ids, the delivery tag, the flag and the lengths of three strings.
const FIXED_BYTES: usize = 16;

/// A message on its way to a consumer. No string but the last two is longer than 255 bytes.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the fields have the names that the protocol gives them")]
pub struct Deliver<'a> {
    pub consumer_tag: &'a [u8],
    pub delivery_tag: u64,
    pub redelivered: bool,
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub properties: &'a [u8],
    pub body: &'a [u8],
}

impl Deliver<'_> {
    /// Appends the same bytes as the method followed by [`put_content`](super::put_content).
    #[inline(always)]
    pub fn encode(self, channel: u16, frame_max: usize, out: &mut Vec<u8>) {
        let Deliver { consumer_tag, exchange, routing_key, properties, body, .. } = self;
        let method_bytes = FIXED_BYTES + consumer_tag.len() + exchange.len() + routing_key.len();
        let header = ContentHeader { class_id: BASIC_CLASS, body_bytes: body.len() as u64, properties };
        append(
            out,
            [
                &head(FrameKind::Method, channel, method_bytes),
                &METHOD_IDS,
                &[consumer_tag.len() as u8],
                consumer_tag,
                &self.delivery_tag.to_be_bytes(),
                &[self.redelivered.into(), exchange.len() as u8],
                exchange,
                &[routing_key.len() as u8],
                routing_key,
                &[FRAME_END],
                &header.front(channel),
                properties,
                &[FRAME_END],
            ],
        );
        put_body(out, channel, body, frame_max);
    }
}

/// The frames of one delivery, from which to make others that differ only in their tags and bodies.
pub struct DeliverTemplate {
    frames: SmallVec<[u8; 192]>,
    tag_at: usize,
    body_at: usize,
}

impl DeliverTemplate {
    /// `frames` are all those of one delivery, whose body fits one frame.
    #[inline(always)]
    pub fn new(frames: &[u8], body_bytes: usize) -> DeliverTemplate {
        const CONSUMER_TAG_AT: usize = HEAD_BYTES + METHOD_IDS.len();
        let tag_at = CONSUMER_TAG_AT + 1 + usize::from(frames[CONSUMER_TAG_AT]);
        DeliverTemplate {
            frames: SmallVec::from_slice(frames),
            tag_at,
            body_at: frames.len() - body_bytes - 1,
        }
    }

    /// Appends a delivery whose body has the length of the first one's.
    #[inline(always)]
    pub fn encode(&self, delivery_tag: u64, body: &[u8], out: &mut Vec<u8>) {
        let start: usize = out.len();
        out.extend_from_slice(&self.frames);
        let frames: &mut [u8] = &mut out[start..];
        overwrite(&mut frames[self.tag_at..], &delivery_tag.to_be_bytes());
        overwrite(&mut frames[self.body_at..], body);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::codec::{Method, put_content};

    #[test]
    fn a_delivery_has_the_bytes_of_its_frames() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..400).map(|_| random.u8(..)).collect();
        for _ in 0..2000 {
            let (delivery_tag, redelivered, channel) = (random.u64(..), random.bool(), random.u16(..));
            let [consumer_tag, exchange, routing_key, properties, body] =
                [255, 20, 255, 40, 110].map(|most| &bytes[random.usize(..100)..][..random.usize(..=most)]);
            let deliver =
                Deliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key, properties, body };
            let (mut at_once, mut by_frame) = (vec![1], vec![1]);
            deliver.encode(channel, 100, &mut at_once);
            Method::BasicDeliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key }
                .encode(channel, &mut by_frame);
            put_content(&mut by_frame, channel, properties, body, 100);
            assert_eq!(at_once, by_frame);

            if body.len() <= 92 {
                let (delivery_tag, body) = (random.u64(..), &bytes[300..][..body.len()]);
                DeliverTemplate::new(&at_once[1..], body.len()).encode(delivery_tag, body, &mut at_once);
                Deliver { delivery_tag, body, ..deliver }.encode(channel, 100, &mut by_frame);
                assert_eq!(at_once, by_frame);
            }
        }
    }
}
