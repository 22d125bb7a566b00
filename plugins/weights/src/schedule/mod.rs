//! From what each rank holds to who writes which bytes where. Nothing here does I/O.
//!
//! The schedule of a large job has tens of millions of pieces, so it never exists as a whole. Ranks
//! exchange the two [`Census`]es, which are small. Each sender then runs [`assign`], which gives the
//! same result everywhere, and keeps its own pieces as a [`Route`].

mod assign;
mod census;
mod model;
mod route;

pub use assign::{Links, Loads, Piece, Scaling, assign};
pub use census::Census;
pub use model::Model;
pub use route::{Batch, Route, Stretch};
