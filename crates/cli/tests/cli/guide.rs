//! Runs the guide's commands.
