//! Rows of text, lined up for a terminal.

use indicatif::HumanCount;
use unicode_width::UnicodeWidthStr;

use super::terminal::escaped;
use crate::management::json::Rate;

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

/// A count, grouped in thousands.
pub(super) fn number(count: u64) -> String {
    HumanCount(count).to_string()
}

/// A rate, rounded and grouped in thousands, or a dash if the broker gave none.
pub(super) fn per_second(details: &Rate) -> String {
    details.rate.map_or_else(|| "-".into(), |rate| number(rate.round() as u64))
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
