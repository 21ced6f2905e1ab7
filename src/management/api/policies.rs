//! Policies.

use crate::management::call::Call;
use crate::management::definitions::{read, write};
use crate::management::failure::{OrMissing, Reply, done, stored};
use crate::management::fields::Fields;
use crate::management::listing;

pub async fn list(call: Call) -> Reply {
    listing::list(&call, call.vhosts()?.iter().flat_map(|vhost| write::policies(vhost)))
}

pub async fn get(call: Call) -> Reply {
    let mut policies = write::policies(&*call.vhost()?).into_iter();
    listing::one(&call, policies.find(|policy| policy["name"] == call.named("policy")).or_missing()?)
}

pub async fn put(call: Call) -> Reply {
    let vhost = call.managed_vhost()?;
    let policy = read::policy(call.named("policy"), Fields::of(&call.json().await?)?)?;
    stored(vhost.put_policy(policy).await?)
}

pub async fn delete(call: Call) -> Reply {
    call.managed_vhost()?.delete_policy(call.named("policy")).await.or_missing()?;
    done()
}
