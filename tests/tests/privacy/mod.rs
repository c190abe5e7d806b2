//! What each privacy scheme lets the host see, judged by the calls that cross the boundary.

mod apart;
mod bounds;
mod changes;
mod frames;
mod sizes;
mod watched;
