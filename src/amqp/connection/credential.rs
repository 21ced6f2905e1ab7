//! The token of an open connection: its expiry, and its renewal by `connection.update-secret`.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use crate::amqp::codec::{Method, ReplyCode};
use crate::amqp::fault::Fault;
use crate::amqp::wire::Wire;
use crate::engine::access::User;
use crate::error::Error;
use crate::session::{Pending, Session};

/// An expiry is on the wall clock, which may be set, so it is looked at this often.
const MAX_WAIT_MS: u64 = 60_000;

pub(super) struct Credential {
    /// When to see whether the token has expired.
    pub(super) deadline_ms: u64,
    renewal: Option<Pending<Result<Arc<User>, Error>>>,
}

impl Credential {
    pub(super) fn new(session: &Session, now_ms: u64) -> Credential {
        Credential { deadline_ms: deadline_ms(session, now_ms), renewal: None }
    }

    /// Sets the next deadline.
    pub(super) fn rearm(&mut self, session: &Session, now_ms: u64) {
        self.deadline_ms = deadline_ms(session, now_ms);
    }

    /// Whether a new secret is being checked. No input is taken meanwhile.
    #[inline]
    pub(super) fn is_renewing(&self) -> bool {
        self.renewal.is_some()
    }

    pub(super) fn renew(&mut self, session: &Session, secret: &[u8]) {
        self.renewal = Some(session.check_secret(secret));
    }

    /// Answers a renewal that has been checked, and returns whether there was one.
    pub(super) fn poll(
        &mut self,
        session: &mut Session,
        wire: &mut Wire,
        waker: &Waker,
    ) -> Result<bool, Fault> {
        let polled =
            self.renewal.as_mut().map(|renewal| renewal.as_mut().poll(&mut Context::from_waker(waker)));
        let Some(Poll::Ready(user)) = polled else { return Ok(false) };
        self.renewal = None;
        let refused =
            |cause| Fault::new(ReplyCode::NotAllowed, format_args!("the new secret was refused: {cause}"));
        session.set_user(user.map_err(refused)?);
        self.rearm(session, wire.now_ms);
        wire.send(0, Method::ConnectionUpdateSecretOk);
        Ok(true)
    }
}

fn deadline_ms(session: &Session, now_ms: u64) -> u64 {
    session.user().expires_at_us().map_or(u64::MAX, |at_us| {
        let left_us = at_us.saturating_sub(session.core.services.clock.wall_us());
        now_ms + left_us.div_ceil(1000).clamp(1, MAX_WAIT_MS)
    })
}
