//! A *burst* is the publishes that follow another in the same read, go to the same exchange and have nothing to check.
//! The rights that the first one found hold for them too, so they are taken in tight loops.

use super::{Channel, Cx};
use crate::amqp::codec::{BASIC_CLASS, ContentHeader, FRAME_END, Frame, FrameKind};
use crate::message::Message;
use crate::session::{Address, Keyed};
use crate::sync::FastPath;

/// Messages go on to their queues once this many are gathered, so that they are still in cache.
pub(super) const MAX_BATCH: u32 = 256;
/// What comes before the exchange's name in a `basic.publish`: the ids, a reserved field and the name's length.
const BEFORE_EXCHANGE_BYTES: usize = 7;

/// The header and the whole body at the front of `rest`, if they are there and in order.
#[inline(always)]
pub(super) fn whole_content<'a>(
    rest: &mut &'a [u8],
    channel: u16,
    frame_max: usize,
) -> Option<(&'a [u8], &'a [u8])> {
    let (header, after) = Frame::expect(rest, FrameKind::Header, channel, frame_max)
        .filter(|_| FastPath::WholeContent.is_on())?;
    let header = ContentHeader::parse(header).ok().filter(|header| header.class_id == BASIC_CLASS)?;
    let (body, after) = if header.body_bytes == 0 {
        (&[][..], after)
    } else {
        Frame::expect(after, FrameKind::Body, channel, frame_max)?
    };
    (body.len() as u64 == header.body_bytes).then(|| {
        *rest = after;
        (header.properties, body)
    })
}

/// The routing key of `payload`, if that is a publish which differs in nothing else from `method`, to `address`.
#[inline(always)]
fn key_in<'a>(payload: &'a [u8], method: Frame<'_>, address: Address<'_>) -> Option<&'a [u8]> {
    let before_key: &[u8] = &method.payload[..BEFORE_EXCHANGE_BYTES + address.exchange.len()];
    let [key_bytes, key @ .., flags] = payload.strip_prefix(before_key)? else { return None };
    ((usize::from(*key_bytes), *flags) == (key.len(), address.mandatory.into())).then_some(key)
}

impl Channel {
    /// Takes the burst at the front of `rest`. The publish before it was `method`, to `address`.
    #[inline(always)]
    pub(super) fn accept_burst(
        &mut self,
        method: Frame<'_>,
        address: Address<'_>,
        rest: &mut &[u8],
        cx: &mut Cx<'_>,
    ) {
        let has_same_key = |channel: &Channel, rest: &[u8], cx: &Cx<'_>| {
            let (payload, _) = Frame::expect(rest, FrameKind::Method, channel.number, cx.wire.frame_max)?;
            key_in(payload, method, address).map(|key| key == address.key)
        };
        let mut is_same_key: Option<bool> = has_same_key(self, rest, cx);
        if is_same_key == Some(true) && cx.session.intake.can_repeat() {
            self.accept_repeats(method, address, rest, cx);
            is_same_key = has_same_key(self, rest, cx);
        }
        if is_same_key == Some(false) && cx.session.intake.can_vary_key() && FastPath::KeyedBurst.is_on() {
            self.accept_keyed(method, address, rest, cx);
        }
    }

    /// Takes publishes for as long as they repeat `method`, so that its route holds for them too.
    #[inline(never)]
    fn accept_repeats(&mut self, method: Frame<'_>, address: Address<'_>, rest: &mut &[u8], cx: &mut Cx<'_>) {
        let (frame_max, mut input, mut batched) = (cx.wire.frame_max, *rest, self.batched);
        let mut run = cx.session.intake.repeats(address);
        while batched < MAX_BATCH
            && let Some((payload, mut after)) =
                Frame::expect(input, FrameKind::Method, self.number, frame_max)
            && payload == method.payload
            && let Some((properties, body)) = whole_content(&mut after, self.number, frame_max)
            && let Some(head) = run.check(properties, body.len())
        {
            run.add(batched, Message::copied(head, body));
            // Bodies of one size come with the very same bytes before them.
            let front: &[u8] = &input[..input.len() - after.len() - body.len() - 1];
            let first: u32 = batched;
            (batched, input) = (batched + 1, after);
            while batched < MAX_BATCH
                && let Some((before, after)) = input.split_at_checked(front.len())
                && let Some((body, [FRAME_END, after @ ..])) = after.split_at_checked(body.len())
                && before == front
            {
                run.add(batched, Message::copied(head, body));
                (batched, input) = (batched + 1, after);
            }
            run.count(body.len(), batched - first);
        }
        (*rest, self.batched) = (input, batched);
    }

    /// Takes publishes for as long as they differ from `method` only in their keys, and no key equals the one before it.
    #[inline(never)]
    fn accept_keyed(&mut self, method: Frame<'_>, address: Address<'_>, rest: &mut &[u8], cx: &mut Cx<'_>) {
        let (frame_max, mut last_key, mut keyed) = (cx.wire.frame_max, address.key, Keyed::default());
        // What is read ahead of a message that cannot be taken here is wasted, so it starts small.
        let mut wanted: usize = 1;
        loop {
            let (mut input, room) = (*rest, MAX_BATCH.saturating_sub(self.batched) as usize);
            let mut starts: [&[u8]; Keyed::CAPACITY + 1] = [input; _];
            while keyed.count() < wanted.min(room)
                && let Some((payload, mut after)) =
                    Frame::expect(input, FrameKind::Method, self.number, frame_max)
                && let Some(key) = key_in(payload, method, address)
                && key != last_key
                && let Some(content) = whole_content(&mut after, self.number, frame_max)
            {
                keyed.push(key, content);
                (last_key, input, starts[keyed.count()]) = (key, after, after);
            }
            if keyed.count() == 0 {
                return;
            }
            let taken: usize = cx.session.intake.add_keyed(self.batched, address, &keyed);
            (*rest, self.batched) = (starts[taken], self.batched + taken as u32);
            if taken < wanted {
                return;
            }
            keyed.clear();
            wanted = Keyed::CAPACITY.min(4 * wanted);
        }
    }
}
