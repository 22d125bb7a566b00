//! Works out, from what each rank holds, who writes which bytes where. Nothing here does I/O.
//!
//! The schedule of a large job has tens of millions of pieces, so it never exists as a whole. Ranks
//! exchange the two [`TensorTable`]s, which are small. Each rank then runs [`assign`], which
//! gives the same result everywhere, and keeps its own pieces as a [`SendPlan`] or a [`ReceivePlan`].

mod assign;
mod batch;
mod model;
mod receive_plan;
mod send_plan;
mod table;

pub use assign::{Links, Loads, Piece, Scaling, assign};
pub use batch::{Batch, Extent, total_bytes};
pub use model::Model;
pub use receive_plan::ReceivePlan;
pub use send_plan::SendPlan;
pub use table::TensorTable;
