//! The names of Leveret's own additions to AMQP, which `leveret move`, `consume` and `publish` use.
//!
//! The server lists each capability in its greeting. None has any effect on a client that does not ask.

/// A client's capability: what its channels hold when they close goes back to the queue without using
/// up an attempt or starting a retry's wait.
pub(crate) const UNCOUNTED_RETURNS: &str = "uncounted_returns";
/// A client's capability: a message that a queue drops as a duplicate is nacked rather than acked.
pub(crate) const NACK_DUPLICATES: &str = "nack_duplicates";
/// The server's capability: passive declarations take [`COUNT_DELAYED`] and [`CHECK_TYPE`].
pub(crate) const PASSIVE_ARGUMENTS: &str = "passive_arguments";
/// On a passive `queue.declare`: the count includes messages that wait out a delay or a retry.
pub(crate) const COUNT_DELAYED: &str = "x-count-delayed";
/// On a passive `exchange.declare`: the answer is 406 unless the exchange is of the type given.
pub(crate) const CHECK_TYPE: &str = "x-check-type";
/// The server's capability: a declaration takes [`TEMPORARY`].
pub(crate) const TEMPORARY_EXCHANGES: &str = "temporary_exchanges";
/// On the `exchange.declare` that makes a transient exchange: it is deleted when the connection ends.
pub(crate) const TEMPORARY: &str = "x-temporary";
/// A capability of both sides, for `Engine::connect`. The client's messages may be delayed in any queue, a change of
/// its prefetch reaches running consumers, and its lost deliveries count. The server takes [`LIBRARY_CALL`].
pub(crate) const LIBRARY: &str = "library";
/// On a passive `queue.declare`: makes it the call that this names, whose parameters are the other arguments.
pub(crate) const LIBRARY_CALL: &str = "x-library-call";
/// The code of the `basic.return` that answers such a call, or a library's `tx.commit`. Its body is a field table.
pub(crate) const ANSWER_CODE: u16 = 200;
