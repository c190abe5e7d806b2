//! `du`, `diff` with a folder, and listings of all tenants.
