//! Turning values into bodies, and back.

use super::TraceContext;
use crate::error::{BoxError, Error, ErrorKind};
use crate::message::{Message, MessageBuilder};

/// A format for values of the type `T`. With the `serde` feature, `Json` is one.
///
/// ```
/// use leveret::{BoxError, Codec};
///
/// struct BigEndian;
///
/// impl Codec<u64> for BigEndian {
///     fn content_type(&self) -> &str {
///         "application/octet-stream"
///     }
///     fn encode(&self, value: &u64) -> Result<Vec<u8>, BoxError> {
///         Ok(value.to_be_bytes().into())
///     }
///     fn decode(&self, body: &[u8]) -> Result<u64, BoxError> {
///         Ok(u64::from_be_bytes(body.try_into()?))
///     }
/// }
///
/// let numbers = leveret::Engine::in_memory().queue("numbers").declare()?.typed_with(BigEndian);
/// numbers.publish(&42)?;
/// assert_eq!(*numbers.consume()?.recv()?, 42);
/// # Ok::<(), leveret::Error>(())
/// ```
pub trait Codec<T>: Send + Sync + 'static {
    /// The `content_type` of the messages that it makes.
    fn content_type(&self) -> &str;

    /// Makes a body.
    ///
    /// # Errors
    ///
    /// Whatever keeps the format from holding `value`.
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError>;

    /// Reads a body.
    ///
    /// # Errors
    ///
    /// Whatever is wrong with `body`. Its text becomes the reason on the dead letter.
    fn decode(&self, body: &[u8]) -> Result<T, BoxError>;
}

/// JSON, for any type that serde can write and read.
#[cfg(feature = "serde")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> Codec<T> for Json {
    fn content_type(&self) -> &str {
        "application/json"
    }

    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        Ok(serde_json::to_vec(value)?)
    }

    fn decode(&self, body: &[u8]) -> Result<T, BoxError> {
        Ok(serde_json::from_slice(body)?)
    }
}

impl Message {
    /// Begins a message whose body is `value` in the format of `codec`. It has the codec's content type, and the
    /// [current trace](TraceContext::current) if there is one.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput), with the codec's error as its source.
    pub fn encode<T>(codec: &(impl Codec<T> + ?Sized), value: &T) -> Result<MessageBuilder, Error> {
        let failed = |cause| Error::caused_by(ErrorKind::InvalidInput, "cannot encode the value", cause);
        let builder =
            Message::builder(codec.encode(value).map_err(failed)?).content_type(codec.content_type());
        Ok(TraceContext::current().iter().fold(builder, MessageBuilder::trace_context))
    }

    /// Reads the body with `codec`, whatever the content type says.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput), with the codec's error as its source.
    pub fn decode<T>(&self, codec: &(impl Codec<T> + ?Sized)) -> Result<T, Error> {
        let failed = |cause| Error::caused_by(ErrorKind::InvalidInput, "cannot decode the body", cause);
        codec.decode(self.body()).map_err(failed)
    }
}
