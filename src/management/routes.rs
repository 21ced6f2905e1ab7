//! Every route, with the role that it needs. Rights in a virtual host are the handler's to check.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, get, on};
use futures_util::future::BoxFuture;

use super::api::{
    account, auth, backup, bindings, cluster, connections, consumers, events, exchanges, export,
    feature_flags, fetch, globals, health, import, limits, nodes, overview, parameters, policies, preview,
    publish, queues, search, shovels, streams, topic_permissions, unsupported, users, vhosts,
};
use super::app::AppCell;
use super::call::Call;
use super::failure::{Failure, Reply};
use super::output::Responder;
use super::{console, metrics};
use crate::engine::access::Role;
use crate::engine::events::Actor;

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
        GET "/api/feature-flags" feature_flags::list,
        GET "/api/extensions" unsupported::none,
        GET "/api/deprecated-features" unsupported::none,
        GET "/api/deprecated-features/used" unsupported::none,
        GET "/api/whoami" auth::whoami,
        GET "/api/whoami/permissions" account::permissions,
        GET "/api/whoami/permissions/{vhost}/{name}" account::rights,
        PUT "/api/whoami/password" account::put_password,
        POST "/api/preview/queues/{vhost}" preview::queue,
        POST "/api/preview/exchanges/{vhost}" preview::exchange,
        POST "/api/session" auth::log_in,
        DELETE "/api/session" auth::log_out,
        POST "/api/login" unsupported::cookie_login,

        GET "/api/aliveness-test/{vhost}" health::running,
        GET "/api/health/checks/alarms" health::alarms,
        GET "/api/health/checks/local-alarms" health::alarms,
        GET "/api/health/checks/virtual-hosts" health::running,
        GET "/api/health/checks/is-in-service" health::running,
        GET "/api/health/checks/ready-to-serve-clients" health::running,
        GET "/api/health/checks/metadata-store/initialized" health::running,
        GET "/api/health/checks/metadata-store/initialized/with-data" health::running,
        GET "/api/health/checks/node-is-quorum-critical" health::quorum_critical,
        GET "/api/healthchecks/node" health::running,
        GET "/api/healthchecks/node/{node}" health::running,
        GET "/api/health/checks/reached-target-cluster-size" health::cluster_size,
        GET "/api/health/checks/quorum-queues-without-elected-leaders/all-vhosts" health::running,
        GET "/api/health/checks/quorum-queues-without-elected-leaders/all-vhosts/pattern/{pattern}" health::running,
        GET "/api/health/checks/quorum-queues-without-elected-leaders/vhost/{vhost}" health::running,
        GET "/api/health/checks/quorum-queues-without-elected-leaders/vhost/{vhost}/pattern/{pattern}" health::running,
        GET "/api/health/checks/below-node-connection-limit" health::connection_limit,
        GET "/api/health/checks/certificate-expiration/{within}/{unit}" health::certificates,
        GET "/api/health/checks/port-listener/{port}" health::port,
        GET "/api/health/checks/protocol-listener/{protocols}" health::protocols,

        GET "/api/connections" connections::list,
        GET "/api/connections/{connection}" connections::get,
        DELETE "/api/connections/{connection}" connections::close,
        GET "/api/connections/{connection}/channels" connections::channels,
        GET "/api/connections/{connection}/consumers" connections::consumers,
        GET "/api/connections/{connection}/sessions" connections::sessions,
        GET "/api/connections/username/{user}" connections::list,
        DELETE "/api/connections/username/{user}" connections::close,
        GET "/api/vhosts/{vhost}/connections" connections::list,
        GET "/api/vhosts/{vhost}/channels" connections::channels,
        GET "/api/channels" connections::channels,
        GET "/api/channels/{channel}" connections::channel,
        GET "/api/consumers" consumers::list,
        GET "/api/consumers/{vhost}" consumers::list,

        GET "/api/exchanges" exchanges::list,
        GET "/api/exchanges/{vhost}" exchanges::list,
        GET "/api/exchanges/{vhost}/{exchange}" exchanges::get,
        PUT "/api/exchanges/{vhost}/{exchange}" exchanges::put,
        DELETE "/api/exchanges/{vhost}/{exchange}" exchanges::delete,
        GET "/api/exchanges/{vhost}/{exchange}/bindings/source" bindings::from_exchange,
        GET "/api/exchanges/{vhost}/{exchange}/bindings/destination" bindings::to_exchange,
        POST "/api/exchanges/{vhost}/{exchange}/publish" publish::publish,
        POST "/api/exchanges/{vhost}/{exchange}/find" search::find,
        POST "/api/exchanges/{vhost}/{exchange}/remove" search::remove,

        GET "/api/queues" queues::list,
        GET "/api/queues/detailed" queues::list,
        GET "/api/queues/{vhost}" queues::list,
        GET "/api/queues/{vhost}/{queue}" queues::get,
        PUT "/api/queues/{vhost}/{queue}" queues::put,
        DELETE "/api/queues/{vhost}/{queue}" queues::delete,
        GET "/api/queues/{vhost}/{queue}/bindings" bindings::to_queue,
        DELETE "/api/queues/{vhost}/{queue}/contents" queues::purge,
        POST "/api/queues/{vhost}/{queue}/get" fetch::get,
        POST "/api/queues/{vhost}/{queue}/peek" fetch::peek,
        POST "/api/queues/{vhost}/{queue}/find" search::find,
        POST "/api/queues/{vhost}/{queue}/remove" search::remove,
        POST "/api/queues/{vhost}/{queue}/redrive" search::redrive,
        PUT "/api/queues/{vhost}/{queue}/pause" queues::pause,
        DELETE "/api/queues/{vhost}/{queue}/pause" queues::resume,
        DELETE "/api/queues/{vhost}/{queue}/groups/{group}" streams::delete_group,
        GET "/api/queues/quorum/{vhost}/{queue}/status" queues::replicas,

        GET "/api/bindings" bindings::list,
        GET "/api/bindings/{vhost}" bindings::list,
        GET "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}" bindings::between,
        POST "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}" bindings::post,
        GET "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}/{key}" bindings::get,
        DELETE "/api/bindings/{vhost}/e/{exchange}/{kind}/{destination}/{key}" bindings::delete,

        GET "/api/vhosts" vhosts::list,
        GET "/api/vhost-limits" limits::of_vhosts,
        GET "/api/vhost-limits/{vhost}" limits::of_vhosts,
        GET "/api/policies" policies::list,
        GET "/api/policies/{vhost}" policies::list,
        GET "/api/policies/{vhost}/{policy}" policies::get,
        GET "/api/operator-policies" policies::list,
        GET "/api/operator-policies/{vhost}" policies::list,
        GET "/api/operator-policies/{vhost}/{policy}" policies::get,
        GET "/api/shovels" shovels::list,
        GET "/api/shovels/{vhost}" shovels::list,
        GET "/api/shovels/vhost/{vhost}/{name}" shovels::get,
    ]
    Policymaker: [
        GET "/api/parameters" parameters::list,
        GET "/api/parameters/{component}" parameters::list,
        GET "/api/parameters/{component}/{vhost}" parameters::list,
        GET "/api/parameters/{component}/{vhost}/{name}" parameters::get,
        PUT "/api/parameters/{component}/{vhost}/{name}" parameters::put,
        DELETE "/api/parameters/{component}/{vhost}/{name}" parameters::delete,
        DELETE "/api/shovels/vhost/{vhost}/{name}" shovels::delete,
        DELETE "/api/shovels/vhost/{vhost}/{name}/restart" shovels::restart,
        PUT "/api/policies/{vhost}/{policy}" policies::put,
        DELETE "/api/policies/{vhost}/{policy}" policies::delete,
        GET "/api/global-parameters" globals::list,
        PUT "/api/global-parameters/{name}" globals::put,
        GET "/api/global-parameters/{name}" globals::get,
        DELETE "/api/global-parameters/{name}" globals::delete,
        POST "/api/preview/policies/{vhost}" preview::policy,
    ]
    Monitoring: [
        GET "/api/events" events::list,
        GET "/api/cluster" cluster::get,
        GET "/api/nodes" nodes::list,
        GET "/api/nodes/{node}" nodes::get,
        GET "/api/nodes/{node}/memory" nodes::memory,
        GET "/api/nodes/{node}/memory/relative" nodes::relative_memory,
        GET "/api/nodes/{node}/memory/ets" nodes::table_memory,
        GET "/api/nodes/{node}/memory/ets/relative" nodes::table_memory,
        GET "/api/nodes/{node}/memory/ets/{filter}" nodes::table_memory,
        GET "/api/nodes/{node}/memory/ets/{filter}/relative" nodes::table_memory,
        GET "/api/auth/attempts/{node}" auth::attempts,
        DELETE "/api/auth/attempts/{node}" auth::reset_attempts,
        GET "/api/auth/attempts/{node}/source" unsupported::none,
        DELETE "/api/auth/attempts/{node}/source" auth::reset_attempts,
        GET "/metrics" metrics::per_queue,
        GET "/metrics/per-object" metrics::per_queue,
        GET "/metrics/aggregated" metrics::aggregated,
        GET "/metrics/detailed" metrics::detailed,
    ]
    Administrator: [
        GET "/api/vhosts/{vhost}" vhosts::get,
        PUT "/api/vhosts/{vhost}" vhosts::put,
        DELETE "/api/vhosts/{vhost}" vhosts::delete,
        POST "/api/vhosts/{vhost}/start/{node}" unsupported::already_so,
        POST "/api/vhosts/{vhost}/deletion/protection" unsupported::protection,
        DELETE "/api/vhosts/{vhost}/deletion/protection" unsupported::already_so,
        GET "/api/vhosts/{vhost}/permissions" users::permissions,
        GET "/api/vhosts/{vhost}/topic-permissions" topic_permissions::list,
        GET "/api/users" users::list,
        GET "/api/users/without-permissions" users::without_permissions,
        POST "/api/users/bulk-delete" users::delete_many,
        GET "/api/users/{user}" users::get,
        PUT "/api/users/{user}" users::put,
        DELETE "/api/users/{user}" users::delete,
        GET "/api/users/{user}/permissions" users::permissions,
        GET "/api/users/{user}/topic-permissions" topic_permissions::list,
        GET "/api/permissions" users::permissions,
        GET "/api/permissions/{vhost}/{user}" users::permission,
        PUT "/api/permissions/{vhost}/{user}" users::put_permission,
        DELETE "/api/permissions/{vhost}/{user}" users::delete_permission,
        GET "/api/topic-permissions" topic_permissions::list,
        PUT "/api/topic-permissions/{vhost}/{user}" topic_permissions::put,
        GET "/api/topic-permissions/{vhost}/{user}" topic_permissions::list,
        DELETE "/api/topic-permissions/{vhost}/{user}" topic_permissions::delete,
        GET "/api/topic-permissions/{vhost}/{user}/{exchange}" topic_permissions::list,
        DELETE "/api/topic-permissions/{vhost}/{user}/{exchange}" topic_permissions::delete,
        PUT "/api/topic-permissions/{vhost}/{user}/{exchange}" topic_permissions::put,
        GET "/api/user-limits" limits::of_users,
        GET "/api/user-limits/{user}" limits::of_users,
        PUT "/api/user-limits/{user}/{name}" limits::put_of_user,
        DELETE "/api/user-limits/{user}/{name}" limits::delete_of_user,
        PUT "/api/vhost-limits/{vhost}/{name}" limits::put_of_vhost,
        DELETE "/api/vhost-limits/{vhost}/{name}" limits::delete_of_vhost,
        PUT "/api/operator-policies/{vhost}/{policy}" policies::put,
        DELETE "/api/operator-policies/{vhost}/{policy}" policies::delete,
        POST "/api/preview/operator-policies/{vhost}" preview::operator_policy,
        PUT "/api/cluster/members/{name}" cluster::add,
        DELETE "/api/cluster/members/{name}" cluster::remove,
        PUT "/api/cluster/leader" cluster::hand_over,
        GET "/api/backup" backup::backup,
        GET "/api/definitions" export::export,
        POST "/api/definitions" import::import,
        GET "/api/definitions/{vhost}" export::export,
        POST "/api/definitions/{vhost}" import::import,
        GET "/api/all-configuration" export::export,
        POST "/api/all-configuration" import::import,
        PUT "/api/cluster-name" overview::put_cluster_name,
        PUT "/api/feature-flags/{name}/enable" feature_flags::enable,
        GET "/api/auth/hash_password/{password}" auth::hash_password,
        GET "/api/config/effective" unsupported::erlang_settings,
        DELETE "/api/reset" nodes::reset_rates,
        DELETE "/api/reset/{node}" nodes::reset_rates,
        POST "/api/rebalance/queues" unsupported::already_so,
        POST "/api/queues/{vhost}/{queue}/actions" unsupported::queue_actions,
        POST "/api/queues/quorum/{vhost}/{queue}/replicas/add" unsupported::replicas,
        DELETE "/api/queues/quorum/{vhost}/{queue}/replicas/delete" unsupported::replicas,
        POST "/api/queues/quorum/replicas/on/{node}/grow" unsupported::replicas,
        DELETE "/api/queues/quorum/replicas/on/{node}/shrink" unsupported::replicas,
    ]
};

/// The method and path of each route that needs a login.
#[cfg(feature = "internals")]
pub fn guarded_routes() -> impl Iterator<Item = (&'static str, &'static str)> {
    ROUTES.iter().map(|(_, method, path, _)| (method.as_str(), *path))
}

pub(super) fn router(app: &Arc<AppCell>) -> Router {
    let probed = Arc::clone(app);
    let mut router = console::router()
        .route("/health", get(async move || health::probe(&probed)))
        .route("/api/auth", get(auth::settings));
    for (role, method, path, handler) in ROUTES {
        let app = Arc::clone(app);
        let filter: MethodFilter = method.clone().try_into().expect("the table has only standard methods");
        router = router.route(path, on(filter, move |request| answer(app, *role, *handler, request)));
    }
    router.fallback(async || Failure::missing()).method_not_allowed_fallback(other_method)
}

async fn answer(app: Arc<AppCell>, role: Role, handler: Handler, request: Request) -> Reply {
    let (responder, response) = Responder::new();
    let responder = Arc::new(responder);
    let call = Call::admit(&app, role, request, Arc::clone(&responder)).await?;
    // As a task of its own, a change is finished even if its client hangs up.
    let reply = Actor::scope(Some(call.actor.clone()), handler(call));
    tokio::spawn(async move { responder.send(reply.await.into_response()) });
    response.await.map_err(|_| Failure::internal("the request failed; the log says why"))
}

/// For a method that the path does not take. The router adds the `Allow` header.
async fn other_method(method: Method) -> Response {
    if method == Method::OPTIONS {
        return StatusCode::OK.into_response();
    }
    let reason = format!("this path does not take {method}");
    Failure::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", reason).into_response()
}
