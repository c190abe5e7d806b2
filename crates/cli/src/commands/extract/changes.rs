//! Lists what a restore changes, while it runs.

use std::{
    io::{self, BufWriter, Write},
    sync::{Mutex, PoisonError},
};

use anyhow::{Result, anyhow};
use sealstore_agent::{Action, TreePath};
use serde_json::{Value, json};

use crate::output::{json, stdout::Stdout};

/// A line for each change and then the summary, or one JSON object that starts with `changes`.
pub(super) struct ChangeList {
    is_json: bool,
    shows_unchanged: bool,
    state: Mutex<State>,
}

struct State {
    out: BufWriter<Stdout>,
    is_empty: bool,
    failure: Option<io::Error>,
}

const JSON_START: &str = r#"{"changes":["#;

impl ChangeList {
    pub(super) fn new(is_json: bool, shows_unchanged: bool) -> Self {
        let state = State { out: BufWriter::new(Stdout), is_empty: true, failure: None };
        Self { is_json, shows_unchanged, state: state.into() }
    }

    /// A failure to print does not stop the restore, and is reported at the end.
    pub(super) fn add(&self, action: Action, path: &TreePath) {
        let word = match action {
            Action::New => "new",
            Action::Changed => "changed",
            Action::Metadata => "metadata",
            Action::Kept => "kept",
            Action::Deleted => "deleted",
            _ if self.shows_unchanged => "unchanged",
            _ => return,
        };
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let lead = if std::mem::take(&mut state.is_empty) { JSON_START } else { "," };
        let written = if self.is_json {
            let mut object = json!({ "action": word });
            json::set_bytes(
                &mut object,
                "path",
                if path.is_root() { b"." } else { path.as_bytes() },
            );
            write!(state.out, "{lead}\n{}", json::encode(&object))
        } else {
            writeln!(state.out, "{word:9} {path}")
        };
        state.failure = state.failure.take().or(written.err());
    }

    /// Ends the list with the restore's result. `object` must be a JSON object with some field.
    pub(super) fn finish(&self, object: &Value, text: &str) -> Result<()> {
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let written = if self.is_json {
            let lead = if state.is_empty { JSON_START } else { "\n" };
            writeln!(state.out, "{lead}],{}", &json::encode(object)[1..])
        } else {
            writeln!(state.out, "{text}")
        };
        let printed = state.failure.take().map_or(written, Err).and_then(|()| state.out.flush());
        printed.map_err(|error| anyhow!("cannot write the output: {error}"))
    }
}
