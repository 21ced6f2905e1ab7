//! The `leveret` command.

fn main() -> std::process::ExitCode {
    leveret::run_command()
}
