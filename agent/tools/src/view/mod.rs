//! The job's status for people: as plain tables, and as the screen of `reknit top`.

pub mod rows;
pub mod screen;

use ratatui::text::Span;

/// The width of each column, in cells of a terminal.
fn widths<const N: usize>(head: [&str; N], rows: &[[String; N]]) -> [usize; N] {
    std::array::from_fn(|at| {
        rows.iter().map(|row| Span::raw(&row[at]).width()).fold(head[at].len(), Ord::max)
    })
}

/// Empty if there are no rows.
pub fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.collect();
    let (widths, head) = (widths(head, &rows), head.map(String::from));
    let line = |row: &[String; N]| {
        let padded = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width + 2 - Span::raw(cell).width())
        };
        row.iter().zip(widths).map(padded).collect::<String>().trim_end().to_owned()
    };
    let head = Some(&head).filter(|_| !rows.is_empty());
    head.into_iter().chain(&rows).map(line).collect::<Vec<_>>().join("\n")
}
