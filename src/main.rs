//! The `leveret` command.

#[path = "sync/allocator.rs"]
mod allocator;

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

fn main() -> std::process::ExitCode {
    allocator::start_purging();
    leveret::run_command()
}
