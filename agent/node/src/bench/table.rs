//! A benchmark's rows, in the columns of nccl-tests and as JSON.

use reknit_config::Test;
use serde_json::{Value, json};

use super::{Bench, Row};

struct Columns {
    redop: String,
    root: i64,
    /// In GB/s.
    algbw: f64,
    busbw: f64,
}

fn columns(bench: &Bench, &Row { test, size, seconds, .. }: &Row) -> Columns {
    let others = 1.0 - 1.0 / bench.ranks() as f64;
    let factor = match test {
        Test::AllReduce => 2.0 * others,
        Test::Broadcast | Test::Reduce | Test::SendRecv => 1.0,
        _ => others,
    };
    let reduces = matches!(test, Test::AllReduce | Test::Reduce | Test::ReduceScatter);
    let has_root = matches!(test, Test::Broadcast | Test::Reduce | Test::Gather | Test::Scatter);
    let algbw = size as f64 / seconds.max(1e-9) / 1e9;
    Columns {
        redop: if reduces {
            bench.series.op.to_lowercase().replace("product", "prod")
        } else {
            "none".into()
        },
        root: if has_root { bench.series.root.into() } else { -1 },
        algbw,
        busbw: algbw * factor,
    }
}

fn aligned(mark: char, cells: [&str; 9]) -> String {
    let cells = cells.iter().zip([12, 12, 9, 6, 5, 12, 8, 8, 7]);
    let cells: Vec<_> = cells.map(|(cell, width)| format!("{cell:>width$}")).collect();
    format!("{mark}{}\n", cells.join(" ").trim_end())
}

pub fn heading(bench: &Bench, test: Test) -> String {
    let (nodes, ranks, series) = (bench.nodes.len(), bench.ranks(), &bench.series);
    format!(
        "# {}: ranks {ranks}, nodes {nodes}, iterations {}, warm-ups {}\n{}{}",
        test.name(),
        series.iterations,
        series.warm_ups,
        aligned(
            '#',
            ["size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong"]
        ),
        aligned('#', ["(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", ""]),
    )
}

pub fn line(bench: &Bench, row: &Row) -> String {
    let Columns { redop, root, algbw, busbw } = columns(bench, row);
    let [time, algbw, busbw] = [row.seconds * 1e6, algbw, busbw].map(|value| format!("{value:.2}"));
    let wrong = row.wrong.map_or("N/A".into(), |wrong| wrong.to_string());
    let (size, count, root) = (row.size.to_string(), row.count.to_string(), root.to_string());
    aligned(' ', [&size, &count, &bench.series.dtype, &redop, &root, &time, &algbw, &busbw, &wrong])
}

pub fn json(bench: &Bench, rows: &[Row]) -> Value {
    let row = |row: &Row| {
        let Columns { redop, root, algbw, busbw } = columns(bench, row);
        json!({
            "test": row.test.name(), "size": row.size, "count": row.count, "type": bench.series.dtype,
            "redop": redop, "root": root, "time_us": row.seconds * 1e6, "algbw": algbw, "busbw": busbw,
            "wrong": row.wrong,
        })
    };
    json!({
        "version": 1, "ranks": bench.ranks(), "nodes": bench.nodes, "iterations": bench.series.iterations,
        "warm_ups": bench.series.warm_ups, "results": rows.iter().map(row).collect::<Value>(),
    })
}
