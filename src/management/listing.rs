//! What the query does to any list: filter by name, sort, page, and cut to columns.

use std::cmp::Ordering;

use axum::http::StatusCode;
use serde_json::{Map, Value as Json};

use super::call::Call;
use super::failure::{Failure, Reply, encoded, ok};
use crate::engine::Pattern;

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 500;
const MAX_COLUMNS: usize = 256;

/// The fields that are asked for, as dotted paths. None means all.
pub(super) struct Columns<'a>(Vec<&'a str>);

pub(super) struct Listing<'a> {
    columns: Columns<'a>,
    filter: Filter,
    sort: Option<&'a str>,
    is_reversed: bool,
    /// The number of the page, from 1, and its size.
    page: Option<(usize, usize)>,
    /// How many items passed the filter, if they were cut down to the page already.
    narrowed_from: Option<usize>,
}

enum Filter {
    All,
    /// In lower case.
    Part(String),
    Pattern(Pattern),
}

/// Answers with a list that is cheap to build in full.
pub(super) fn list(call: &Call, items: impl IntoIterator<Item = Json>) -> Reply {
    let listing = Listing::of(call)?;
    let mut items: Vec<Json> = items.into_iter().collect();
    let total = items.len();
    items.retain(|item| item["name"].as_str().is_none_or(|name| listing.admits(name)));
    listing.reply(total, &items, |item, _| item.clone())
}

/// Answers with one object.
pub(super) fn one(call: &Call, item: Json) -> Reply {
    ok(&Columns::of(call)?.cut(item))
}

impl<'a> Columns<'a> {
    pub(super) fn of(call: &'a Call) -> Result<Columns<'a>, Failure> {
        let paths: Vec<&str> = call.query("columns").into_iter().flat_map(|all| all.split(',')).collect();
        if paths.len() > MAX_COLUMNS {
            return Err(Failure::bad_request(format!("at most {MAX_COLUMNS} columns can be named")));
        }
        Ok(Columns(paths.into_iter().map(str::trim).collect()))
    }

    /// Whether the field `key`, or anything inside it, is asked for.
    pub(super) fn want(&self, key: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|path| path.split('.').next() == Some(key))
    }

    fn cut(&self, item: Json) -> Json {
        if self.0.is_empty() { item } else { cut(item, &self.0) }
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
            None => Filter::All,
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
            columns: Columns::of(call)?,
            filter,
            sort: call.query("sort"),
            is_reversed: call.query_flag("sort_reverse")?,
            page: number("page", i32::MAX as usize)?.map(|page| (page, size)),
            narrowed_from: None,
        })
    }

    /// Whether the filter lets `name` through.
    pub(super) fn admits(&self, name: &str) -> bool {
        match &self.filter {
            Filter::All => true,
            Filter::Part(part) => name.to_lowercase().contains(part),
            Filter::Pattern(pattern) => pattern.matches(name),
        }
    }

    /// Cuts what passed the filter down to the page, unless a sort needs all of it. So a page of a long
    /// list asks only its own queues for their counts.
    pub(super) fn narrow<T>(&mut self, items: &mut Vec<T>) {
        if let (Some((page, size)), None, false) = (self.page, self.sort, self.is_reversed) {
            self.narrowed_from = Some(items.len());
            items.drain(..items.len().min((page - 1).saturating_mul(size)));
            items.truncate(size);
        }
    }

    /// Answers with `items`, which are those of `total` that passed the filter. Only the rows on the
    /// page are rendered in full, one at a time; `render` may leave out what the columns do not want.
    pub(super) fn reply<T>(
        &self,
        total: usize,
        items: &[T],
        render: impl Fn(&T, &Columns<'_>) -> Json,
    ) -> Reply {
        let mut order: Vec<(Json, &T)> = items.iter().map(|item| (Json::Null, item)).collect();
        if let Some(path) = self.sort {
            let only = Columns(vec![path]);
            let pointer = format!("/{}", path.replace('.', "/"));
            for (key, item) in &mut order {
                *key = render(item, &only).pointer_mut(&pointer).map(Json::take).unwrap_or_default();
            }
        }
        match (self.sort, self.is_reversed) {
            (None, false) => {}
            (None, true) => order.reverse(),
            (Some(_), false) => order.sort_by(|one, other| compare(&one.0, &other.0)),
            (Some(_), true) => order.sort_by(|one, other| compare(&other.0, &one.0)),
        }
        let rows = |part: &[(Json, &T)]| {
            let row = |(_, item): &(Json, &T)| self.columns.cut(render(item, &self.columns)).to_string();
            part.iter().map(row).collect::<Vec<String>>().join(",")
        };
        let Some((page, size)) = self.page else {
            return Ok(encoded(StatusCode::OK, format!("[{}]", rows(&order))));
        };
        let filtered = self.narrowed_from.unwrap_or(order.len());
        let pages = filtered.div_ceil(size);
        if page > pages && filtered > 0 {
            let reason = format!("Page out of range, page: {page} page size: {size}, len: {filtered}");
            return Err(Failure::new(StatusCode::BAD_REQUEST, "page_out_of_range", reason));
        }
        let part = order
            .chunks(size)
            .nth(if self.narrowed_from.is_some() { 0 } else { page - 1 })
            .unwrap_or_default();
        let (count, items) = (part.len(), rows(part));
        let body = format!(
            "{{\"filtered_count\":{filtered},\"item_count\":{count},\"items\":[{items}],\"page\":{page},\
             \"page_count\":{pages},\"page_size\":{size},\"total_count\":{total}}}"
        );
        Ok(encoded(StatusCode::OK, body))
    }
}

/// What is absent comes first, then truth values, numbers and text.
fn compare(one: &Json, other: &Json) -> Ordering {
    let number = |json: &Json| json.as_f64().unwrap_or(f64::NEG_INFINITY);
    (one.as_str().cmp(&other.as_str()))
        .then_with(|| number(one).total_cmp(&number(other)))
        .then_with(|| one.as_bool().cmp(&other.as_bool()))
}
