//! W3C trace context, carried from a publish to the handler of its message.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use crate::error::Error;
use crate::message::{Message, MessageBuilder};

const PARENT_HEADER: &str = "traceparent";
const STATE_HEADER: &str = "tracestate";
/// The lengths of the fields of a `traceparent`: version, trace, parent and flags.
const FIELD_LENGTHS: [usize; 4] = [2, 32, 16, 2];

thread_local! {
    static CURRENT: RefCell<Option<TraceContext>> = const { RefCell::new(None) };
}

/// The trace that a message belongs to, in the W3C's headers `traceparent` and `tracestate`, which OpenTelemetry's
/// libraries read and write.
///
/// A [`TypedQueue`](crate::TypedQueue) stamps its messages with the [current](TraceContext::current) one. A
/// [`Worker`](crate::Worker) makes that of each message current in its handler, so it passes on from job to job.
///
/// ```
/// use leveret::{Message, TraceContext};
///
/// let context = TraceContext::parse("00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01")?;
/// let message = Message::builder("resize 42.png").trace_context(&context).build()?;
///
/// assert_eq!(message.trace_context().unwrap().trace_id(), "4bf92f3577b34da6a3ce929d0e0e4736");
/// # Ok::<(), leveret::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TraceContext {
    parent: Arc<str>,
    state: Option<Arc<str>>,
}

impl TraceContext {
    /// Reads the value of a `traceparent` header.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is malformed.
    pub fn parse(traceparent: &str) -> Result<TraceContext, Error> {
        let text = traceparent.trim();
        let fields: Vec<&str> = text.splitn(5, '-').collect();
        let is_hex = |(field, length): (&&str, usize)| {
            field.len() == length && field.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        };
        let is_zero = |field: &str| field.bytes().all(|digit| digit == b'0');
        // Only a later version may have further fields.
        let is_valid = (fields.len() == 4 || (fields.len() == 5 && fields[0] != "00"))
            && fields.iter().zip(FIELD_LENGTHS).all(is_hex)
            && !(fields[0] == "ff" || is_zero(fields[1]) || is_zero(fields[2]));
        if !is_valid {
            let form =
                "00-TRACE-PARENT-FLAGS, with 32, 16 and 2 lower-case hexadecimal digits and no id of zero";
            return Err(Error::invalid(format!("a traceparent has the form {form}")));
        }
        Ok(TraceContext { parent: text.into(), state: None })
    }

    /// Adds the value of a `tracestate` header.
    #[must_use]
    pub fn with_state(self, tracestate: &str) -> TraceContext {
        TraceContext { state: Some(tracestate.into()), ..self }
    }

    /// The value of `traceparent`.
    #[must_use]
    pub fn traceparent(&self) -> &str {
        &self.parent
    }

    /// The value of `tracestate`.
    #[must_use]
    pub fn tracestate(&self) -> Option<&str> {
        self.state.as_deref()
    }

    /// The 32 digits that name the trace.
    #[must_use]
    pub fn trace_id(&self) -> &str {
        &self.parent[3..35]
    }

    /// The context of the innermost [`scope`](TraceContext::scope) that is running on this thread.
    #[must_use]
    pub fn current() -> Option<TraceContext> {
        CURRENT.try_with(|current| current.borrow().clone()).ok()?
    }

    /// Awaits `future` with this as the current context. A task that it spawns does not inherit that.
    pub async fn scope<F: Future>(self, future: F) -> F::Output {
        scoped(Some(self), future).await
    }

    /// Calls `work` with this as the current context.
    pub fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        with_current(Some(self.clone()), work)
    }
}

pub(super) async fn scoped<F: Future>(context: Option<TraceContext>, future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|task| with_current(context.clone(), || future.as_mut().poll(task))).await
}

fn with_current<T>(context: Option<TraceContext>, work: impl FnOnce() -> T) -> T {
    /// Puts the outer context back, also after a panic.
    struct Outer(Option<TraceContext>);
    impl Drop for Outer {
        fn drop(&mut self) {
            CURRENT.set(self.0.take());
        }
    }
    let _outer = Outer(CURRENT.replace(context));
    work()
}

impl Message {
    /// The trace that its headers name, unless they are missing or malformed.
    #[must_use]
    pub fn trace_context(&self) -> Option<TraceContext> {
        let context = TraceContext::parse(self.header(PARENT_HEADER)?.as_str()?).ok()?;
        let state = self.header(STATE_HEADER).and_then(|state| state.as_str().map(Arc::from));
        Some(TraceContext { state, ..context })
    }
}

impl MessageBuilder {
    /// Makes the message part of a trace: `traceparent` and `tracestate`.
    pub fn trace_context(self, context: &TraceContext) -> MessageBuilder {
        let builder = self.header(PARENT_HEADER, context.traceparent());
        match context.tracestate() {
            Some(state) => builder.header(STATE_HEADER, state),
            None => builder.remove_header(STATE_HEADER),
        }
    }
}
