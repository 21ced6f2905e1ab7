//! Messages that carry a Rust value in place of a body.

use std::any::Any;
use std::sync::Arc;

use super::Message;

impl Message {
    /// A message that carries `value` as it is, for one allocation and no serialising. Clones, and the copies
    /// that an exchange makes, share the value.
    ///
    /// Only an engine [in memory](crate::Engine::in_memory) takes such a message. Its body is empty, and that
    /// is all that an AMQP client would get. The memory limit counts the value's own size, not what it points to.
    ///
    /// ```
    /// struct Tick {
    ///     price: f64,
    /// }
    ///
    /// let ticks = leveret::Engine::in_memory().queue("ticks").declare()?;
    /// ticks.publish(leveret::Message::from_value(Tick { price: 1.25 }))?;
    ///
    /// let delivery = ticks.get()?.expect("one is waiting");
    /// assert_eq!(delivery.value::<Tick>().map(|tick| tick.price), Some(1.25));
    /// # Ok::<(), leveret::Error>(())
    /// ```
    #[inline]
    pub fn from_value<T: Any + Send + Sync>(value: T) -> Message {
        Message::from_shared_value(Arc::new(value))
    }

    /// The value, if the message carries one of the type `T`.
    #[inline]
    pub fn value<T: Any>(&self) -> Option<&T> {
        self.any_value()?.downcast_ref()
    }

    /// Takes the value out. Other copies of the message may still share it; `Arc::unwrap_or_clone` gives it whole.
    ///
    /// # Errors
    ///
    /// The message, unless it carries a value of the type `T`.
    pub fn into_value<T: Any + Send + Sync>(self) -> Result<Arc<T>, Message> {
        self.shared_value().and_then(|value| value.downcast().ok()).ok_or(self)
    }
}
