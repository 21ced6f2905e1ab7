//! Rows of text, lined up for a terminal.

use indicatif::HumanCount;
use serde_json::Value as Json;
use unicode_width::UnicodeWidthStr;

use super::terminal::escaped;

/// Cells are padded to at most this width, so that one long name does not widen every row.
const MAX_PADDED_WIDTH: usize = 60;

#[derive(Clone, Copy)]
pub(super) enum Align {
    Left,
    Right,
}

/// A line for each row, with control characters made visible.
pub(super) fn table<const N: usize>(
    aligns: [Align; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(|cell| escaped(&cell))).collect();
    let widths: [usize; N] = std::array::from_fn(|at| {
        rows.iter().map(|row| row[at].width()).max().unwrap_or(0).min(MAX_PADDED_WIDTH)
    });
    let line = |row: &[String; N]| {
        let cells: [String; N] = std::array::from_fn(|at| {
            let padding = " ".repeat(widths[at].saturating_sub(row[at].width()));
            match aligns[at] {
                Align::Left => row[at].clone() + &padding,
                Align::Right => padding + &row[at],
            }
        });
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<String>>().join("\n")
}

/// A count or rate from the API, rounded and grouped in thousands. One that is absent is zero.
pub(super) fn number(value: &Json) -> String {
    HumanCount(value.as_u64().unwrap_or_else(|| value.as_f64().unwrap_or(0.0).round() as u64)).to_string()
}

pub(super) fn text(value: &Json) -> String {
    value.as_str().unwrap_or_default().into()
}

/// `1 message`, `1,200 messages`.
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_letters_line_up_and_control_characters_are_shown() {
        let rows = [["注文", "1"], ["a\x1b\n", "20"]].map(|row| row.map(String::from));
        assert_eq!(table([Align::Left, Align::Right], rows), "注文        1\na\\u{1b}\\n  20");
    }
}
