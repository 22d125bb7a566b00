//! Tests of the whole head in one process: the real parts on a real database, with the routes called
//! directly and the tasks ticked at chosen times.

mod api;
mod groups;
mod head;
mod identity;
mod integrity;
mod node_routes;
mod power;
mod rollouts;
mod tasks;
mod team;
