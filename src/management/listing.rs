//! What the query does to any list: filter by name, sort, page, and cut to columns.
//!
//! A list is a vector of handles, whose memory is reserved. Rows are rendered one at a time as the client
//! reads, so a row shows its object as it is then, and one that has been deleted meanwhile is left out.

use std::borrow::Cow;
use std::cmp::Ordering;

use axum::http::StatusCode;
use serde::Serialize;
use serde_json::{Map, Value as Json};
use tokio::task::coop::consume_budget;

use super::budget::Reservation;
use super::call::Call;
use super::failure::{Failure, Reply, to_json};
use super::raw::Raw;
use crate::engine::Pattern;

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 500;
const MAX_COLUMNS: usize = 256;
/// A sort compares only this much of a text.
const MAX_KEY_BYTES: usize = 256;

/// A handle to one row of a list.
pub(super) trait Item {
    /// What the `name` filter looks at. A row without a name passes any filter.
    fn name(&self) -> Option<Cow<'_, str>> {
        None
    }

    /// What the `search` filter looks at beside the name.
    fn other_names(&self) -> Vec<&str> {
        Vec::new()
    }

    /// The memory that the handle owns beside its own size.
    fn heap_bytes(&self) -> usize {
        0
    }
}

/// The fields that are asked for, as dotted paths. None means all.
struct Columns<'a>(Vec<&'a str>);

pub(super) struct Listing<'a> {
    call: &'a Call,
    columns: Columns<'a>,
    filter: Filter,
    sort: Option<&'a str>,
    is_reversed: bool,
    /// The number of the page, from 1, and its size.
    page: Option<(usize, usize)>,
}

/// The items that passed the filter.
pub(super) struct Selection<T> {
    pub(super) items: Vec<T>,
    /// How many there were before the filter.
    total: usize,
    _reservation: Reservation,
}

enum Filter {
    All,
    /// In lower case.
    Part(String),
    /// The same, in the name or one of the other names.
    PartOfAny(String),
    Pattern(Pattern),
}

/// The value that a row is sorted by. The variants are in their sort order.
#[derive(PartialEq, PartialOrd)]
pub(super) enum SortKey {
    Absent,
    Bool(bool),
    Number(f64),
    Text(Box<str>),
}

/// Answers with the items from `gather`, each as `describe` shows it.
pub(super) async fn list<T: Item, R: Serialize>(
    call: &Call,
    gather: impl Fn() -> Result<Vec<T>, Failure>,
    describe: impl Fn(&T) -> R,
) -> Reply {
    let listing = Listing::of(call)?;
    let selection = listing.select(gather).await?;
    listing.reply(&selection, |at| std::future::ready(Some(describe(&selection.items[at])))).await
}

/// Answers with one object.
pub(super) async fn one(call: &Call, item: impl Serialize) -> Reply {
    let text = to_json(&Columns::of(call)?.cut(item));
    let mut output = call.json_output();
    output.write(&text).await?;
    output.finish().await
}

/// A row, whole or cut to its columns.
#[derive(Serialize)]
#[serde(untagged)]
enum Cut<R> {
    Whole(R),
    Part(Json),
}

impl<T> Selection<T> {
    /// For rows that have no name to filter by, and whose memory the caller has reserved.
    pub(super) fn unfiltered(items: Vec<T>, reservation: Reservation) -> Selection<T> {
        Selection { total: items.len(), items, _reservation: reservation }
    }
}

impl<'a> Columns<'a> {
    fn of(call: &'a Call) -> Result<Columns<'a>, Failure> {
        let paths: Vec<&str> = call.query("columns").into_iter().flat_map(|all| all.split(',')).collect();
        if paths.len() > MAX_COLUMNS {
            return Err(Failure::bad_request(format!("at most {MAX_COLUMNS} columns can be named")));
        }
        Ok(Columns(paths.into_iter().map(str::trim).collect()))
    }

    fn cut<R: Serialize>(&self, row: R) -> Cut<R> {
        if self.0.is_empty() {
            return Cut::Whole(row);
        }
        Cut::Part(cut(serde_json::to_value(row).expect("the API's types have only string keys"), &self.0))
    }
}

fn cut(item: Json, paths: &[&str]) -> Json {
    let keep = |(key, value): (String, Json)| {
        if paths.contains(&key.as_str()) {
            return Some((key, value));
        }
        let inner: Vec<&str> =
            paths.iter().filter_map(|path| path.strip_prefix(&key)?.strip_prefix('.')).collect();
        (!inner.is_empty()).then(|| (key, cut(value, &inner)))
    };
    match item {
        Json::Object(fields) => fields.into_iter().filter_map(keep).collect::<Map<_, _>>().into(),
        Json::Array(items) => items.into_iter().map(|item| cut(item, paths)).collect(),
        other => other,
    }
}

impl<'a> Listing<'a> {
    pub(super) fn of(call: &'a Call) -> Result<Listing<'a>, Failure> {
        let filter = match call.query("name") {
            None => call.query("search").map_or(Filter::All, |text| Filter::PartOfAny(text.to_lowercase())),
            Some(text) if call.query_flag("use_regex")? => {
                Filter::Pattern(Pattern::new(&format!("(?i){text}"))?)
            }
            Some(text) => Filter::Part(text.to_lowercase()),
        };
        let number = |name: &str, max: usize| {
            let parse = |text: &str| text.parse().ok().filter(|number| (1..=max).contains(number));
            let wrong = || {
                let reason = format!("'{name}' must be a whole number from 1 to {max}");
                Failure::new(StatusCode::BAD_REQUEST, "invalid_pagination_parameters", reason)
            };
            call.query(name).map(|text| parse(text).ok_or_else(wrong)).transpose()
        };
        let size = number("page_size", MAX_PAGE_SIZE)?.unwrap_or(DEFAULT_PAGE_SIZE);
        Ok(Listing {
            call,
            columns: Columns::of(call)?,
            filter,
            sort: call.query("sort"),
            is_reversed: call.query_flag("sort_reverse")?,
            page: number("page", i32::MAX as usize)?.map(|page| (page, size)),
        })
    }

    fn admits(&self, item: &impl Item) -> Result<bool, Failure> {
        Ok(match &self.filter {
            Filter::All => true,
            Filter::Part(part) => item.name().is_none_or(|name| name.to_lowercase().contains(part)),
            Filter::PartOfAny(part) => {
                let has_part = |name: &str| name.to_lowercase().contains(part);
                item.name().is_some_and(|name| has_part(&name))
                    || item.other_names().into_iter().any(has_part)
            }
            Filter::Pattern(pattern) => item.name().map_or(Ok(true), |name| pattern.matches(&name))?,
        })
    }

    /// The memory that putting one row in order takes.
    pub(super) fn order_bytes(&self) -> usize {
        size_of::<usize>() + self.sort.map_or(0, |_| size_of::<SortKey>() + MAX_KEY_BYTES)
    }

    /// Gathers and filters the items, once there is memory for them.
    pub(super) async fn select<T: Item>(
        &self,
        gather: impl Fn() -> Result<Vec<T>, Failure>,
    ) -> Result<Selection<T>, Failure> {
        let build = || {
            let all = gather()?;
            let total = all.len();
            let admitted = |item: T| self.admits(&item).map(|is_admitted| is_admitted.then_some(item));
            let mut items =
                all.into_iter().map(admitted).filter_map(Result::transpose).collect::<Result<Vec<T>, _>>()?;
            items.shrink_to_fit();
            let bytes =
                items.iter().map(|item| size_of::<T>() + item.heap_bytes() + self.order_bytes()).sum();
            Ok(((items, total), bytes))
        };
        let ((items, total), _reservation) = self.call.app.budget.hold(build).await?;
        Ok(Selection { items, total, _reservation })
    }

    /// The items that an answer may show: those of the page, unless a sort needs all.
    pub(super) fn candidates<'s, T>(&self, selection: &'s Selection<T>) -> &'s [T] {
        match (self.page, self.sort, self.is_reversed) {
            (Some((page, size)), None, false) => {
                selection.items.chunks(size).nth(page - 1).unwrap_or_default()
            }
            _ => &selection.items,
        }
    }

    /// Answers with `selection`. `row` renders the item at an index, or finds that it has gone.
    pub(super) async fn reply<T, R: Serialize, F: Future<Output = Option<R>>>(
        &self,
        selection: &Selection<T>,
        row: impl Fn(usize) -> F,
    ) -> Reply {
        let row = &row;
        self.reply_by_key(selection, |at, path| async move { SortKey::of(&row(at).await?, path) }, row).await
    }

    /// Like [`reply`](Self::reply), for rows that are costly to render. A sort calls only `key`, which gets an
    /// index and the path of a field, and must agree with `row`.
    pub(super) async fn reply_by_key<T, R, K, F>(
        &self,
        selection: &Selection<T>,
        key: impl Fn(usize, &'a str) -> K,
        row: impl Fn(usize) -> F,
    ) -> Reply
    where
        R: Serialize,
        K: Future<Output = Option<SortKey>>,
        F: Future<Output = Option<R>>,
    {
        let (filtered, total) = (selection.items.len(), selection.total);
        let order = self.order(filtered, &key).await;
        let shown = match self.page {
            None => &order[..],
            Some((page, size)) if page > filtered.div_ceil(size) && filtered > 0 => {
                let reason = format!("Page out of range, page: {page} page size: {size}, len: {filtered}");
                return Err(Failure::new(StatusCode::BAD_REQUEST, "page_out_of_range", reason));
            }
            Some((page, size)) => order.chunks(size).nth(page - 1).unwrap_or_default(),
        };
        let (mut output, mut written) = (self.call.json_output(), 0);
        output.write(if self.page.is_some() { b"{\"items\":[" } else { b"[" }).await?;
        for at in shown {
            consume_budget().await;
            if let Some(row) = row(*at).await {
                output.element(&mut written, self.columns.cut(row)).await?;
            }
        }
        let end = self.page.map_or_else(
            || "]".to_owned(),
            |(page, size)| {
                let pages = filtered.div_ceil(size);
                format!(
                    "],\"filtered_count\":{filtered},\"item_count\":{written},\"page\":{page},\
                     \"page_count\":{pages},\"page_size\":{size},\"total_count\":{total}}}"
                )
            },
        );
        output.write(end.as_bytes()).await?;
        output.finish().await
    }

    /// The indices of `count` rows, in the order that the query asks for.
    async fn order<K: Future<Output = Option<SortKey>>>(
        &self,
        count: usize,
        key: &impl Fn(usize, &'a str) -> K,
    ) -> Vec<usize> {
        let mut order: Vec<usize> = (0..count).collect();
        let Some(path) = self.sort else {
            if self.is_reversed {
                order.reverse();
            }
            return order;
        };
        let mut keys = Vec::with_capacity(count);
        for at in 0..count {
            consume_budget().await;
            keys.push(key(at, path).await.unwrap_or(SortKey::Absent));
        }
        order.sort_by(|one, other| {
            let ordering = keys[*one].partial_cmp(&keys[*other]).unwrap_or(Ordering::Equal);
            if self.is_reversed { ordering.reverse() } else { ordering }
        });
        order
    }
}

impl SortKey {
    /// The field of `row` at a dotted `path`.
    pub(super) fn of(row: &impl Serialize, path: &str) -> Option<SortKey> {
        let text = serde_json::to_string(row).ok()?;
        match path.split('.').try_fold(Raw::new(&text).ok()?, Raw::get)?.parse().ok()? {
            Json::Bool(truth) => Some(SortKey::Bool(truth)),
            Json::Number(number) => number.as_f64().map(SortKey::Number),
            Json::String(text) => Some(SortKey::text(&text)),
            _ => None,
        }
    }

    pub(super) fn text(text: &str) -> SortKey {
        SortKey::Text(text[..text.floor_char_boundary(MAX_KEY_BYTES)].into())
    }
}
