//! Every route, with the role that it needs. Rights in a virtual host are the handler's to check.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::Method;
use axum::routing::{MethodFilter, get, on};
use futures_util::future::BoxFuture;

use super::api::{
    bindings, connections, exchanges, health, messages, overview, policies, queues, unsupported, users,
    vhosts,
};
use super::call::Call;
use super::failure::{Failure, Reply};
use super::{App, api, console, metrics};
use crate::engine::access::Role;

type Handler = fn(Call) -> BoxFuture<'static, Reply>;

macro_rules! routes {
    ($($role:ident: [$($method:ident $path:literal $handler:path,)*])*) => {
        &[$($((Role::$role, Method::$method, $path, |call| Box::pin($handler(call))),)*)*]
    };
}

static ROUTES: &[(Role, Method, &str, Handler)] = routes! {
    Management: [
        GET "/api/overview" overview::overview,
        GET "/api/vhosts/{vhost}/overview" overview::overview,
        GET "/api/version" overview::version,
        GET "/api/cluster-name" overview::cluster_name,
        GET "/api/feature-flags" overview::feature_flags,
        GET "/api/extensions" unsupported::none,
        GET "/api/deprecated-features" unsupported::none,
        GET "/api/deprecated-features/used" unsupported::none,
        GET "/api/whoami" users::whoami,
        POST "/api/session" users::log_in,
        DELETE "/api/session" users::log_out,

        GET "/api/aliveness-test/{vhost}" health::vhost,
        GET "/api/health/checks/alarms" health::alarms,
        GET "/api/health/checks/local-alarms" health::alarms,
        GET "/api/health/checks/virtual-hosts" health::running,
        GET "/api/health/checks/is-in-service" health::running,
        GET "/api/health/checks/ready-to-serve-clients" health::running,
        GET "/api/health/checks/metadata-store/initialized" health::running,
        GET "/api/health/checks/metadata-store/initialized/with-data" health::running,
        GET "/api/health/checks/node-is-quorum-critical" health::running,
        GET "/api/healthchecks/node" health::running,
        GET "/api/health/checks/port-listener/{port}" health::port,
        GET "/api/health/checks/protocol-listener/{protocols}" health::protocols,

        GET "/api/connections" connections::list,
        GET "/api/connections/{connection}" connections::get,
        DELETE "/api/connections/{connection}" connections::close,
        GET "/api/connections/{connection}/channels" connections::channels,
        GET "/api/connections/username/{user}" connections::list,
        DELETE "/api/connections/username/{user}" connections::close,
        GET "/api/vhosts/{vhost}/connections" connections::list,
        GET "/api/vhosts/{vhost}/channels" connections::channels,
        GET "/api/channels" connections::channels,
        GET "/api/channels/{channel}" connections::channel,
        GET "/api/consumers" queues::consumers,
        GET "/api/consumers/{vhost}" queues::consumers,

        GET "/api/exchanges" exchanges::list,
        GET "/api/exchanges/{vhost}" exchanges::list,
        GET "/api/exchanges/{vhost}/{exchange}" exchanges::get,
        PUT "/api/exchanges/{vhost}/{exchange}" exchanges::put,
        DELETE "/api/exchanges/{vhost}/{exchange}" exchanges::delete,
        GET "/api/exchanges/{vhost}/{exchange}/bindings/source" bindings::from_exchange,
        GET "/api/exchanges/{vhost}/{exchange}/bindings/destination" bindings::to_exchange,
        POST "/api/exchanges/{vhost}/{exchange}/publish" messages::publish,

        GET "/api/queues" queues::list,
        GET "/api/queues/detailed" queues::list,
        GET "/api/queues/{vhost}" queues::list,
        GET "/api/queues/{vhost}/{queue}" queues::get,
        PUT "/api/queues/{vhost}/{queue}" queues::put,
        DELETE "/api/queues/{vhost}/{queue}" queues::delete,
        GET "/api/queues/{vhost}/{queue}/bindings" bindings::to_queue,
        DELETE "/api/queues/{vhost}/{queue}/contents" queues::purge,
        POST "/api/queues/{vhost}/{queue}/get" messages::get,
        POST "/api/queues/{vhost}/{queue}/peek" messages::peek,

        GET "/api/bindings" bindings::list,
        GET "/api/bindings/{vhost}" bindings::list,
        GET "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}" bindings::between,
        POST "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}" bindings::post,
        GET "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}/{key}" bindings::get,
        DELETE "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}/{key}" bindings::delete,

        GET "/api/vhosts" vhosts::list,
        GET "/api/vhost-limits" unsupported::none,
        GET "/api/vhost-limits/{vhost}" unsupported::none,
        GET "/api/policies" policies::list,
        GET "/api/policies/{vhost}" policies::list,
        GET "/api/policies/{vhost}/{policy}" policies::get,
        GET "/api/operator-policies" unsupported::none,
        GET "/api/operator-policies/{vhost}" unsupported::none,
    ]
    Policymaker: [
        PUT "/api/policies/{vhost}/{policy}" policies::put,
        DELETE "/api/policies/{vhost}/{policy}" policies::delete,
        GET "/api/parameters" unsupported::none,
        GET "/api/parameters/{component}" unsupported::none,
        GET "/api/parameters/{component}/{vhost}" unsupported::none,
        PUT "/api/parameters/{component}/{vhost}/{name}" unsupported::parameters,
        GET "/api/global-parameters" unsupported::none,
        PUT "/api/global-parameters/{name}" unsupported::parameters,
    ]
    Monitoring: [
        GET "/api/nodes" overview::nodes,
        GET "/api/nodes/{node}" overview::node,
        GET "/metrics" metrics::per_queue,
        GET "/metrics/per-object" metrics::per_queue,
        GET "/metrics/aggregated" metrics::aggregated,
        GET "/metrics/detailed" metrics::detailed,
    ]
    Administrator: [
        GET "/api/vhosts/{vhost}" vhosts::get,
        PUT "/api/vhosts/{vhost}" vhosts::put,
        DELETE "/api/vhosts/{vhost}" vhosts::delete,
        GET "/api/vhosts/{vhost}/permissions" users::permissions,
        GET "/api/vhosts/{vhost}/topic-permissions" unsupported::none,
        GET "/api/users" users::list,
        GET "/api/users/without-permissions" users::without_permissions,
        POST "/api/users/bulk-delete" users::delete_many,
        GET "/api/users/{user}" users::get,
        PUT "/api/users/{user}" users::put,
        DELETE "/api/users/{user}" users::delete,
        GET "/api/users/{user}/permissions" users::permissions,
        GET "/api/users/{user}/topic-permissions" unsupported::none,
        GET "/api/permissions" users::permissions,
        GET "/api/permissions/{vhost}/{user}" users::permission,
        PUT "/api/permissions/{vhost}/{user}" users::put_permission,
        DELETE "/api/permissions/{vhost}/{user}" users::delete_permission,
        GET "/api/topic-permissions" unsupported::none,
        PUT "/api/topic-permissions/{vhost}/{user}" unsupported::topic_permissions,
        GET "/api/user-limits" unsupported::none,
        GET "/api/user-limits/{user}" unsupported::none,
        PUT "/api/user-limits/{user}/{name}" unsupported::limits,
        PUT "/api/vhost-limits/{vhost}/{name}" unsupported::limits,
        PUT "/api/operator-policies/{vhost}/{name}" unsupported::operator_policies,
        GET "/api/definitions" api::definitions::export,
        POST "/api/definitions" api::definitions::import,
        GET "/api/definitions/{vhost}" api::definitions::export,
        POST "/api/definitions/{vhost}" api::definitions::import,
    ]
};

/// The method and path of each route that needs a login.
#[cfg(feature = "internals")]
pub fn guarded_routes() -> impl Iterator<Item = (&'static str, &'static str)> {
    ROUTES.iter().map(|(_, method, path, _)| (method.as_str(), *path))
}

pub(super) fn router(app: &Arc<App>) -> Router {
    let probed = Arc::clone(app);
    let mut router = console::router().route("/health", get(async move || health::probe(&probed)));
    for (role, method, path, handler) in ROUTES {
        let app = Arc::clone(app);
        let filter: MethodFilter = method.clone().try_into().expect("the table has only standard methods");
        router = router.route(path, on(filter, move |request| answer(app, *role, *handler, request)));
    }
    router.fallback(async || Failure::missing())
}

async fn answer(app: Arc<App>, role: Role, handler: Handler, request: Request) -> Reply {
    let call = Call::admit(app, role, request).await?;
    // As a task of its own, a change is finished even if its client hangs up.
    tokio::spawn(handler(call))
        .await
        .map_err(|_| Failure::internal("the request failed; the log says why"))?
}
