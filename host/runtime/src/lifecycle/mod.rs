//! Making communicators: by connecting, and by splitting, shrinking and growing one.

pub mod builder;
mod children;
mod founding;
pub mod meeting;
pub mod recovery;
mod relay;
mod route_choice;

pub use builder::Builder;
pub use children::Invitation;
