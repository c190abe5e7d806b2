//! What a backup selects, the commands around it, and what it prints.
