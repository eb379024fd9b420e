//! Finds the last Python traceback in the end of a worker's standard error.

use reknit_protocol::{LOST_PEER, Raised};

/// A traceback with more lines than this after it was not the worker's last word.
const MAX_LINES_AFTER: usize = 60;
const MAX_MESSAGE_LINES: usize = 8;
const MAX_ERROR_CHARS: usize = 300;

#[derive(Clone, Debug, PartialEq)]
pub struct Traceback {
    pub raised: Raised,
    /// From its first line to the start of its message.
    pub lines: Vec<String>,
    /// The index of its first line among those it was found in.
    pub start: usize,
}

impl Traceback {
    /// Whether this error follows from another worker's failure.
    pub fn is_consequence(&self) -> bool {
        let from_torch = ["RuntimeError", "torch.distributed."]
            .iter()
            .any(|kind| self.raised.error.starts_with(kind));
        let message = self.lines.iter().rev().take_while(|line| !line.starts_with("  File "));
        from_torch
            && message.into_iter().any(|line| LOST_PEER.iter().any(|sign| line.contains(sign)))
    }
}

/// The lines as a terminal would show them, without colours or PyTorch's `[rank3]: `.
pub fn visible_lines(text: &str) -> Vec<String> {
    let line = |line: &str| {
        let line =
            without_colours(line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default());
        let unranked = line.split_once("[rank").and_then(|(_, rest)| rest.split_once("]:"));
        match unranked {
            Some((rank, rest)) if rank.parse::<u32>().is_ok() => {
                rest.strip_prefix(' ').unwrap_or(rest).to_owned()
            }
            _ => line,
        }
    };
    text.lines().map(line).collect()
}

fn without_colours(line: &str) -> String {
    let mut parts = line.split("\x1b[");
    let first = parts.next().unwrap_or_default();
    let after_code =
        |part: &str| part.find(|c: char| c.is_ascii_alphabetic()).map_or(0, |at| at + 1);
    std::iter::once(first).chain(parts.map(|part| &part[after_code(part)..])).collect()
}

pub fn find(lines: &[String]) -> Option<Traceback> {
    let mut end = lines.len();
    loop {
        let frame = lines[..end].iter().rposition(|line| line.starts_with("  File \""))?;
        let header = lines[..frame].iter().rposition(|line| !line.starts_with("  "));
        let start = match header {
            Some(at) if lines[at].ends_with("Traceback (most recent call last):") => at,
            // A syntax error in the script itself has no header.
            other => other.map_or(0, |at| at + 1),
        };
        // What goes wrong as the interpreter shuts down did not end the worker.
        if start > 0 && lines[start - 1].starts_with("Exception ignored") {
            end = start;
            continue;
        }
        let error = frame + lines[frame..end].iter().position(|line| !line.starts_with("  "))?;
        // The further lines of a long message are indented, as a rule.
        if lines[error..end].iter().filter(|line| !line.starts_with([' ', '\t'])).count()
            > MAX_LINES_AFTER
        {
            return None;
        }
        let (file, rest) = lines[frame].strip_prefix("  File \"")?.rsplit_once("\", line ")?;
        let raised = Raised {
            error: lines[error].chars().take(MAX_ERROR_CHARS).collect(),
            place: format!("{file}:{}", rest.split(',').next()?),
        };
        let message = lines[error..end]
            .iter()
            .take_while(|line| !line.starts_with("Exception ignored"))
            .take(MAX_MESSAGE_LINES)
            .count();
        return Some(Traceback { raised, lines: lines[start..error + message].to_vec(), start });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str) -> Option<Traceback> {
        find(&visible_lines(text))
    }

    #[test]
    fn ranks_colours_and_progress_bars_do_not_hide_a_traceback() {
        let text = "10%\r20%[rank1]: Traceback (most recent call last):\n\
                    [rank1]:   File \x1b[35m\"t.py\"\x1b[0m, line 3, in <module>\n\
                    [rank1]:     x[0]\n[rank1]: KeyError: 0\n";
        let traceback = found(text).unwrap();
        assert_eq!(
            traceback.raised,
            Raised { error: "KeyError: 0".into(), place: "t.py:3".into() }
        );
        assert_eq!(traceback.lines.len(), 4);
        assert!(!traceback.is_consequence());
    }

    #[test]
    fn a_syntax_error_has_no_header() {
        let traceback = found(
            "hello\n  File \"t.py\", line 1\n    x =\n       ^\nSyntaxError: invalid syntax\n",
        )
        .unwrap();
        assert_eq!(
            (traceback.start, traceback.raised.error.as_str()),
            (1, "SyntaxError: invalid syntax")
        );
    }

    #[test]
    fn errors_at_shutdown_are_passed_over() {
        let text = "Traceback (most recent call last):\n  File \"t.py\", line 3, in f\n\
                    RuntimeError: [gloo] Connection closed by peer\n\
                    Exception ignored in: <function __del__>\nTraceback (most recent call last):\n  \
                    File \"u.py\", line 9, in __del__\nOSError: late\n";
        let traceback = found(text).unwrap();
        assert_eq!(traceback.raised.place, "t.py:3");
        assert!(traceback.is_consequence());
    }

    #[test]
    fn a_scripts_own_lost_connection_is_no_consequence() {
        let text =
            "  File \"t.py\", line 3, in f\nConnectionResetError: Connection reset by peer\n";
        assert!(!found(text).unwrap().is_consequence());
    }

    #[test]
    fn a_traceback_from_long_ago_is_not_the_cause() {
        assert_eq!(
            found(&format!("  File \"t.py\", line 3, in f\nOSError\n{}", "step\n".repeat(100))),
            None
        );
    }
}
