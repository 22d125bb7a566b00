//! How well the head knows a machine. This decides who goes first when addresses or time run short.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// Nothing but its MAC is known, and that may be made up.
    Stranger,
    /// It has booted far enough to register.
    Registered,
    /// It is listed in the configuration, or approved.
    Known,
}
