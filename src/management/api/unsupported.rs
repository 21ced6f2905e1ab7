//! What RabbitMQ has and Leveret does not. A list of them is empty, and making one is refused.

use crate::management::call::Call;
use crate::management::definitions::unsupported;
use crate::management::failure::{Failure, Reply};
use crate::management::listing;

pub async fn none(call: Call) -> Reply {
    call.vhosts()?;
    listing::list(&call, [])
}

pub async fn parameters(_: Call) -> Reply {
    Err(Failure::bad_request(unsupported::PARAMETERS))
}

pub async fn topic_permissions(_: Call) -> Reply {
    Err(Failure::bad_request(unsupported::TOPIC_PERMISSIONS))
}

pub async fn limits(_: Call) -> Reply {
    Err(Failure::bad_request(unsupported::LIMITS))
}

pub async fn operator_policies(_: Call) -> Reply {
    Err(Failure::bad_request(unsupported::OPERATOR_POLICIES))
}
