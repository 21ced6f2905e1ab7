//! The web console's files. They hold no data, so they need no login.

use axum::Router;
use axum::http::header;
use axum::routing::get;

macro_rules! files {
    ($($kind:literal: $($name:literal)*,)*) => {
        &[$($((concat!("/console/", $name), $kind, include_str!($name)),)*)*]
    };
}

/// The path, the type and the text.
const FILES: &[(&str, &str, &str)] = files! {
    "image/svg+xml": "icon.svg",
    "text/css; charset=utf-8": "layout.css" "parts.css",
    "text/javascript; charset=utf-8":
        "account.js" "api.js" "app.js" "bindings.js" "breakdown.js" "chart.js" "cluster.js" "columns.js"
        "connections.js" "consumers.js" "definitions.js" "dialog.js" "dom.js" "events.js" "exchanges.js"
        "finder.js" "format.js" "limits.js" "message.js" "messages.js" "overview.js" "page.js"
        "permissions.js" "policies.js" "publish.js" "queue.js" "queues.js" "rates.js" "search.js"
        "settings.js" "shovels.js" "standing.js" "stream.js" "table.js" "topics.js" "traffic.js" "users.js"
        "values.js" "vhosts.js",
};
const PAGE: (&str, &str, &str) = ("/", "text/html; charset=utf-8", include_str!("index.html"));

pub(super) fn router() -> Router {
    FILES.iter().chain([&PAGE]).fold(Router::new(), |router, &(path, kind, text)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    })
}
