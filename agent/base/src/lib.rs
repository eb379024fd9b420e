//! What every part of the command needs: errors, the console, the event loop and the state folder.

pub mod console;
pub mod error;
pub mod runtime;
pub mod state;
