//! Logins: who is asking, the console's sessions, and what RabbitMQ has under `/api/auth`.

use std::time::Duration;

use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use crate::engine::access::MAX_SESSION_IDLE;
use crate::management::call::Call;
use crate::management::failure::{Failure, Reply, done, ok};
use crate::management::{guard, json, sessions};

pub async fn whoami(call: Call) -> Reply {
    ok(&json::WhoAmI {
        name: call.user.name.to_string(),
        tags: call.user.tags.clone(),
        is_internal_user: call.stored_user().is_some(),
    })
}

pub async fn log_in(call: Call) -> Reply {
    if guard::token(&call.headers).is_some() {
        return Err(Failure::no_right("a new session needs the password"));
    }
    let max_s = MAX_SESSION_IDLE.as_secs();
    let idle_s = call.query("idle_seconds").map_or(Some(max_s), |text| text.parse().ok());
    let wrong = || Failure::bad_request(format!("'idle_seconds' must be a whole number from 1 to {max_s}"));
    let idle_limit = Duration::from_secs(idle_s.filter(|it| (1..=max_s).contains(it)).ok_or_else(wrong)?);
    ok(&json::Session { token: sessions::open(call.core(), &call.user, idle_limit).await? })
}

pub async fn log_out(call: Call) -> Reply {
    if let Some(token) = guard::token(&call.headers) {
        call.core().access.close_session(&sessions::digest(token)).await?;
    }
    done()
}

/// Needs no login, as a client asks it to learn how to log in.
pub async fn settings() -> impl IntoResponse {
    ok(&json::AuthSettings { oauth_enabled: false })
}

pub async fn attempts(call: Call) -> Reply {
    call.check_node()?;
    let (accepted, refused) = (call.app.logins_accepted.get(), call.app.logins_refused.get());
    ok(&[json::AuthAttempts {
        protocol: "http".into(),
        auth_attempts: accepted + refused,
        auth_attempts_failed: refused,
        auth_attempts_succeeded: accepted,
    }])
}

pub async fn reset_attempts(call: Call) -> Reply {
    call.check_node()?;
    call.app.logins_accepted.set(0);
    call.app.logins_refused.set(0);
    done()
}

/// In RabbitMQ's default form, which a `password_hash` with no `hashing_algorithm` is taken for.
pub async fn hash_password(call: Call) -> Reply {
    let mut salt = [0; 4];
    getrandom::fill(&mut salt)
        .map_err(|cause| Failure::internal(format!("cannot get a random salt: {cause}")))?;
    let digest = Sha256::new().chain_update(salt).chain_update(call.named("password")).finalize();
    ok(&json::HashedPassword { ok: BASE64_STANDARD.encode([&salt, &digest[..]].concat()) })
}
