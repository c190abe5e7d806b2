//! Tags, pins, and the rules that forget.
