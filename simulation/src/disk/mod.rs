//! A disk in memory that can lose power, fail any operation, fill up or rot.

mod file;
mod image;
mod mount;
mod open_file;
mod state;

pub(crate) use self::{
    file::media_error,
    image::{Harm, Image},
    mount::Mount,
    state::{Operation, SimulatedDisk, Verdict},
};
