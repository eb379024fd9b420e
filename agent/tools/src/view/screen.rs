//! Draws one frame of `reknit top`.

use std::cmp::Reverse;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table};
use reknit_events::Entry;
use reknit_node::status_cache::{Status, Told};
use reknit_protocol::{Activity, ClusterStatus, NodeState, SeatReport, SeatState};

use super::{rows, widths};

const MAX_NODES: usize = 6;
const MAX_LINES: usize = 8;
const MAX_COLUMN: usize = 28;
const BAR: usize = 10;

#[derive(Default)]
pub struct Screen {
    pub has_colour: bool,
    pub slowest_first: bool,
    /// How many seats are scrolled out of sight.
    pub scroll: usize,
    /// Why the status is no longer fresh.
    pub trouble: Option<String>,
}

impl Screen {
    fn paint(&self, colour: Option<Color>) -> Style {
        colour.filter(|_| self.has_colour).map_or(Style::new(), |colour| Style::new().fg(colour))
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>, status: &Status) {
        let (cluster_status, height) =
            (status.cluster_status.as_ref(), usize::from(frame.area().height));
        let nodes = cluster_status.map_or(0, |it| it.nodes.len()).min(MAX_NODES).min(height / 6);
        let lines = MAX_LINES.min(height / 4);
        let [top, nodes, events, keys] = [2, if height < 16 { 0 } else { nodes + 2 }, lines + 1, 1]
            .map(|rows| Constraint::Length(rows as u16));
        let [top, nodes, seats, events, keys] =
            Layout::vertical([top, nodes, Constraint::Fill(1), events, keys]).areas(frame.area());
        let is_well = self.trouble.is_none()
            && cluster_status
                .is_some_and(|it| matches!(it.activity, Activity::Training | Activity::Running));
        let [first, second] = rows::heading(status);
        let style = self.paint(Some(if is_well { Color::Green } else { Color::Yellow })).bold();
        frame.render_widget(
            Paragraph::new(vec![
                Line::styled(self.trouble.clone().unwrap_or(first), style),
                second.into(),
            ]),
            top,
        );
        if let Some(cluster_status) = cluster_status {
            self.draw_nodes(frame, cluster_status, nodes);
            self.draw_seats(frame, cluster_status, seats);
        }
        let line = |told: &Told| {
            let colour = match told.entry() {
                Entry::Fault(_)
                | Entry::NodeLost(_)
                | Entry::CheckpointFailed { .. }
                | Entry::RebootFailed(_) => Some(Color::Red),
                Entry::Warning(_)
                | Entry::NodeQuarantined(_)
                | Entry::NodeBarred(_)
                | Entry::NodeGivenUp(_) => Some(Color::Yellow),
                _ => None,
            };
            Some(Line::styled(rows::event(told)?, self.paint(colour)))
        };
        let latest =
            status.recent[status.recent.len().saturating_sub(lines)..].iter().filter_map(line);
        frame.render_widget(
            Paragraph::new(latest.collect::<Vec<_>>()).block(section("events".into())),
            events,
        );
        let order = if self.slowest_first { "by seat" } else { "slowest first" };
        frame.render_widget(
            Line::styled(format!("q quit   s {order}   ↑ ↓ PgUp PgDn scroll"), Style::new().dim()),
            keys,
        );
    }

    /// Those in trouble come first, since not all may fit.
    fn draw_nodes(&self, frame: &mut Frame<'_>, cluster_status: &ClusterStatus, area: Rect) {
        let is_well = |state| matches!(state, NodeState::Seated | NodeState::Spare);
        let mut nodes: Vec<_> = cluster_status.nodes.iter().collect();
        nodes.sort_by_key(|node| is_well(node.state));
        let shown = nodes.iter().take(MAX_NODES).map(|node| {
            (rows::node(node, cluster_status), (!is_well(node.state)).then_some(Color::Yellow))
        });
        frame.render_widget(
            self.table(rows::NODE, shown).block(section(format!("nodes ({})", nodes.len()))),
            area,
        );
    }

    fn draw_seats(&mut self, frame: &mut Frame<'_>, cluster_status: &ClusterStatus, area: Rect) {
        let computing = |seat: &SeatReport| seat.pace.map(|pace| pace.computing);
        let (mut seats, room) =
            (Vec::from_iter(&cluster_status.seats), usize::from(area.height.saturating_sub(2)));
        if self.slowest_first {
            seats.sort_by_key(|seat| Reverse(computing(seat)));
        }
        self.scroll = self.scroll.min(seats.len().saturating_sub(room));
        let longest = seats.iter().filter_map(|seat| computing(seat)).max().unwrap_or_default();
        let row = |seat: &&SeatReport| {
            let mut cells = rows::seat(seat);
            if let Some(time) = computing(seat).filter(|_| !longest.is_zero()) {
                let bar = "█".repeat((time.div_duration_f64(longest) * BAR as f64).ceil() as usize);
                cells[7] = format!("{:>7} {bar}", cells[7]);
            }
            let colour = match seat.state {
                SeatState::Member => {
                    (seat.is_straggler || seat.still.is_some()).then_some(Color::Yellow)
                }
                SeatState::Away | SeatState::Vacant => Some(Color::Red),
                _ => Some(Color::Cyan),
            };
            (cells, colour)
        };
        let table = self.table(rows::SEAT, seats.iter().skip(self.scroll).take(room).map(row));
        frame.render_widget(table.block(section(format!("seats ({})", seats.len()))), area);
    }

    fn table<const N: usize>(
        &self,
        head: [&'static str; N],
        rows: impl Iterator<Item = ([String; N], Option<Color>)>,
    ) -> Table<'static> {
        let (cells, colours): (Vec<_>, Vec<_>) = rows.unzip();
        let mut widths =
            widths(head, &cells).map(|width| Constraint::Length(width.min(MAX_COLUMN) as u16));
        widths[N - 1] = Constraint::Fill(1);
        let rows = cells
            .into_iter()
            .zip(colours)
            .map(|(cells, colour)| Row::new(cells).style(self.paint(colour)));
        Table::new(rows, widths).column_spacing(2).header(Row::new(head).style(Style::new().bold()))
    }
}

fn section(title: String) -> Block<'static> {
    Block::new()
        .borders(Borders::TOP)
        .border_style(Style::new().dim())
        .title(format!("── {title} "))
}
