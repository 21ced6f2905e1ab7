//! Runs the examples that start a server. They check themselves.

#[path = "../../examples/application_test.rs"]
mod application_test;
#[path = "../../examples/embedded_server.rs"]
mod embedded_server;

#[test]
fn the_embedded_server_example_runs() {
    embedded_server::main().unwrap();
}

#[test]
fn the_application_test_example_runs() {
    application_test::main().unwrap();
}
