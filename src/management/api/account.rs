//! What users can ask and change about themselves.

use crate::engine::access::Right;
use crate::error::ErrorKind;
use crate::management::call::Call;
use crate::management::failure::{Failure, OrMissing, Reply, done, ok};
use crate::management::fields::Fields;
use crate::management::json;
use crate::management::listing::{self, Item};

impl Item for json::Permission {
    fn heap_bytes(&self) -> usize {
        [&self.user, &self.configure, &self.write, &self.read].iter().map(|text| text.len()).sum()
    }
}

/// The user's permission in each virtual host where there is one. A token's scopes are put in the same form.
pub async fn permissions(call: Call) -> Reply {
    let gather = || {
        let (vhosts, user) = (call.vhosts()?, &call.user);
        let own = vhosts.iter().filter_map(|vhost| {
            let [configure, write, read] = user.patterns(vhost)?;
            Some(json::Permission {
                user: user.name.to_string(),
                vhost: vhost.name.to_string(),
                configure,
                write,
                read,
            })
        });
        Ok(own.collect())
    };
    listing::list(&call, gather, json::Permission::clone).await
}

/// What the user may do to a queue or exchange of some name.
pub async fn rights(call: Call) -> Reply {
    let vhost = call.vhost()?;
    let [configure, write, read] =
        Right::ALL.map(|right| call.user.check(&vhost, right, "exchange", call.named("name")).is_ok());
    ok(&json::Rights { configure, write, read })
}

/// It takes the current password too, so that a session alone cannot take an account over.
pub async fn put_password(call: Call) -> Reply {
    let name =
        call.stored_user().ok_or_else(|| Failure::bad_request("a token's user has no password here"))?;
    let (body, access) = (call.json().await?, &call.core().access);
    let fields = Fields::of(&body)?;
    let (current, new) = (fields.needed("current_password")?, fields.needed("password")?);
    if new.is_empty() {
        return Err(Failure::bad_request("an empty password never logs in"));
    }
    let checked = match access.login_by_password(name, current.as_bytes(), true).await {
        Err(error) if error.kind() == ErrorKind::AccessRefused => {
            access.record_refusal(call.actor.clone(), "HTTP", &error);
            return Err(Failure::bad_request("the current password is wrong"));
        }
        checked => checked?,
    };
    let password = access.hash(new).await?;
    // An administrator may have changed or deleted the user while the hash was worked out.
    let user = access.refresh(&checked).filter(|now| now.has_login_of(&checked)).or_missing()?;
    access.put_user(&user.name, user.tags.clone(), Some(password)).await?;
    done()
}
