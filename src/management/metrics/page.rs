//! Prometheus's text format.

use std::fmt::Display;

use crate::management::call::Call;
use crate::management::failure::{Failure, Reply};
use crate::management::output::Output;

pub(super) struct Page<'a>(Output<'a>);

impl Page<'_> {
    pub(super) fn new(call: &Call) -> Page<'_> {
        Page(call.output("text/plain; version=0.0.4; charset=utf-8"))
    }

    /// Starts a counter if `name` ends in `_total`, and otherwise a gauge.
    pub(super) async fn family(&mut self, name: &str, help: &str) -> Result<(), Failure> {
        self.typed_family(name, help, if name.ends_with("_total") { "counter" } else { "gauge" }).await
    }

    pub(super) async fn typed_family(&mut self, name: &str, help: &str, kind: &str) -> Result<(), Failure> {
        self.0.write(format!("# HELP {name} {help}\n# TYPE {name} {kind}\n").as_bytes()).await
    }

    pub(super) async fn series(
        &mut self,
        name: &str,
        labels: &[(&str, &str)],
        value: impl Display,
    ) -> Result<(), Failure> {
        let mut line = String::from(name);
        for (index, (label, text)) in labels.iter().enumerate() {
            line.extend([if index == 0 { "{" } else { "," }, label, "=\""]);
            for character in text.chars() {
                match character {
                    '\\' | '"' => line.extend(['\\', character]),
                    '\n' => line.push_str("\\n"),
                    _ => line.push(character),
                }
            }
            line.push('"');
        }
        line.extend([if labels.is_empty() { " " } else { "} " }, &value.to_string(), "\n"]);
        self.0.write(line.as_bytes()).await
    }

    /// A family with one series and no labels.
    pub(super) async fn single(
        &mut self,
        name: &str,
        help: &str,
        value: impl Display,
    ) -> Result<(), Failure> {
        self.family(name, help).await?;
        self.series(name, &[], value).await
    }

    pub(super) async fn finish(self) -> Reply {
        self.0.finish().await
    }
}
