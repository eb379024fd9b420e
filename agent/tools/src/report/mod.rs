//! The page of `reknit report`: what an event log tells of one run, and how that is drawn.

mod page;
mod story;
mod timeline;

pub use page::page;
pub use story::Story;
