//! A shovel as an item of `parameters`, in an import.

use super::parameter::Component;
use super::step::{Change, Subject};
use crate::engine::Core;
use crate::error::Error;
use crate::management::fields::{Fields, absent};
use crate::message::Table;
use crate::shovel::Definition;

/// Whether an item of `parameters` is a shovel.
pub(super) fn is_one(item: Fields<'_>) -> bool {
    item.get("component").is_some_and(|component| component == Component::Shovel.as_str())
}

/// The `value` of `item`, and what it defines. `author` is the user whose rights limit it.
pub fn read(item: Fields<'_>, author: Option<&str>) -> Result<(Table, Definition), Error> {
    item.get("value").ok_or_else(|| absent("value"))?;
    let value = item.table("value")?;
    let definition = Definition::read(&value)?;
    author.map_or(Ok(()), |author| definition.check_unprivileged(author))?;
    Ok((value, definition))
}

/// Fails with the reason to leave the shovel out.
pub(super) fn plan(core: &Core, subject: &Subject, item: Fields<'_>) -> Result<Change, Error> {
    let author = item.text("author")?;
    let (value, _) = read(item, author)?;
    let vhost = core.vhosts.get(subject.vhost()).ok();
    let current = vhost.and_then(|vhost| core.parameters.get(&(vhost.id, subject.name.clone())));
    // A file that names no author does not free a shovel from the one that it has.
    let is_same =
        current.is_some_and(|it| it.value == value && (author.is_none() || author == it.author.as_deref()));
    Ok(if is_same { Change::Nothing } else { Change::Shovel { value, author: author.map(String::from) } })
}
