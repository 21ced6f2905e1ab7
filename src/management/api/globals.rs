//! Global parameters.

use std::borrow::Cow;
use std::sync::Arc;

use crate::engine::globals::Global;
use crate::management::call::Call;
use crate::management::definitions::{read, write};
use crate::management::failure::{OrMissing, Reply, done, stored};
use crate::management::fields::Fields;
use crate::management::listing::{self, Item};

impl Item for Arc<Global> {
    fn name(&self) -> Option<Cow<'_, str>> {
        Some(self.name.as_str().into())
    }
}

pub async fn list(call: Call) -> Reply {
    listing::list(&call, || Ok(call.core().globals.all()), |global| write::global(global)).await
}

pub async fn get(call: Call) -> Reply {
    listing::one(&call, write::global(&*call.core().globals.get(call.named("name")).or_missing()?)).await
}

pub async fn put(call: Call) -> Reply {
    let value = read::global(Fields::of(&call.json().await?)?)?;
    stored(call.core().globals.put(call.named("name"), &value).await?)
}

pub async fn delete(call: Call) -> Reply {
    call.core().globals.delete(call.named("name")).await.or_missing()?;
    done()
}
