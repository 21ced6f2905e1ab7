//! A shovel as an item of `parameters`, in an export or an import.

use super::step::{Change, Subject};
use crate::engine::Core;
use crate::engine::parameters::Parameter;
use crate::error::Error;
use crate::management::fields::{Fields, absent, from_table};
use crate::management::json;
use crate::message::Table;
use crate::shovel::Definition;

pub const COMPONENT: &str = "shovel";

/// Whether an item of `parameters` is a shovel.
pub(super) fn is_one(item: Fields<'_>) -> bool {
    item.get("component").is_some_and(|component| component == COMPONENT)
}

/// The `value` of `item`, and what it defines. `author` is the user whose rights limit it.
pub fn read(item: Fields<'_>, author: Option<&str>) -> Result<(Table, Definition), Error> {
    item.get("value").ok_or_else(|| absent("value"))?;
    let value = item.table("value")?;
    let definition = Definition::read(&value)?;
    author.map_or(Ok(()), |author| definition.check_unprivileged(author))?;
    Ok((value, definition))
}

/// `vhost` is the name to show, if any.
pub fn write(vhost: Option<&str>, parameter: &Parameter) -> json::Parameter {
    json::Parameter {
        vhost: vhost.map(String::from),
        component: COMPONENT.into(),
        name: parameter.name.clone(),
        value: from_table(&parameter.value),
        author: parameter.author.clone(),
    }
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
