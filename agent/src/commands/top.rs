//! `reknit top`: the job's status on a terminal, kept fresh until the user leaves.

use std::io::IsTerminal;
use std::time::Duration;

use clap::{ArgMatches, Command};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use reknit_base::console::one_line;
use reknit_base::error::{Doing, Error};
use reknit_config::job_flag;
use reknit_node::operator::Operator;
use reknit_node::status_cache::Status;
use reknit_tools::view::screen::Screen;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

const REFRESH: Duration = Duration::from_secs(1);
const PAGE: usize = 10;

pub fn command() -> Command {
    Command::new("top")
        .about("Watch the job's seats, steps, stragglers and faults")
        .arg(job_flag())
        .after_help("Example:\n  NO_COLOR=1 reknit top --job gpt")
}

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    if !std::io::stdout().is_terminal() {
        return Err(Error::WrongCall(
            "`reknit top` needs a terminal; `reknit status` prints the same once".into(),
        ));
    }
    super::block_on(async {
        let operator = super::status::operator(flags).await?;
        let status = operator.status().await?;
        let shown =
            show(&mut ratatui::try_init().doing("use the terminal")?, operator, status).await;
        ratatui::restore();
        shown.map(|()| 0)
    })
}

async fn show(
    terminal: &mut DefaultTerminal,
    operator: Operator,
    mut status: Status,
) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).doing("handle signals")?;
    let mut interrupt = signal(SignalKind::interrupt()).doing("handle signals")?;
    let ((press, mut keys), (update, mut updates)) = (mpsc::channel(64), mpsc::channel(1));
    let read = move || while event::read().is_ok_and(|event| press.blocking_send(event).is_ok()) {};
    std::thread::Builder::new().name("keys".into()).spawn(read).doing("start a thread")?;
    tokio::task::spawn_local(async move {
        while update.send(operator.status().await).await.is_ok() {
            tokio::time::sleep(REFRESH).await;
        }
    });
    let has_colour = super::variable("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut screen = Screen { has_colour, ..Screen::default() };
    loop {
        terminal.draw(|frame| screen.draw(frame, &status)).doing("use the terminal")?;
        tokio::select! {
            Some(update) = updates.recv() => match update {
                Ok(fresh) => (status, screen.trouble) = (fresh, None),
                Err(error) => screen.trouble = Some(one_line(&format!("{error}; this is how it last stood"))),
            },
            event = keys.recv() => match event {
                Some(Event::Key(key)) => match key.code {
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                    KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                    KeyCode::Char('s') => (screen.slowest_first, screen.scroll) = (!screen.slowest_first, 0),
                    KeyCode::Down | KeyCode::Char('j') => screen.scroll += 1,
                    KeyCode::Up | KeyCode::Char('k') => screen.scroll = screen.scroll.saturating_sub(1),
                    KeyCode::PageDown => screen.scroll += PAGE,
                    KeyCode::PageUp => screen.scroll = screen.scroll.saturating_sub(PAGE),
                    _ => {}
                },
                Some(_) => {}
                None => return Ok(()),
            },
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
        }
    }
}
