//! Turns the options that leave things out into a backup's settings.

use std::path::PathBuf;

use anyhow::Result;
use sealstore_agent::{Backup, Marker, Patterns};

use super::input::BackupInput;
use crate::{exit::usage, options::BackupSettings};

/// Refuses the `flags` that would do nothing for `input`.
pub(super) fn check(flags: &BackupSettings, input: &BackupInput) -> Result<()> {
    let has_patterns = !(flags.exclude.is_empty()
        && flags.exclude_file.is_empty()
        && flags.iexclude.is_empty()
        && flags.iexclude_file.is_empty());
    let for_disks = [
        ("exclude-if-present", !flags.exclude_if_present.is_empty()),
        ("exclude-caches", flags.exclude_caches),
        ("exclude-larger-than", flags.exclude_larger_than.is_some()),
        ("exclude-system", flags.exclude_system),
        ("one-file-system", flags.one_file_system),
        ("trust-times", flags.trust_times),
    ];
    let for_disks = for_disks.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag));
    match (input, for_disks) {
        (BackupInput::Paths(_), _) | (BackupInput::Tar(_), None) => Ok(()),
        (BackupInput::Tar(_), Some(flag)) => Err(usage(format!(
            "--{flag} is for folders on this machine, not for --from-tar; use --exclude"
        ))),
        (_, Some(flag)) => Err(usage(format!("a stream has no files to leave out; drop --{flag}"))),
        _ if has_patterns => {
            Err(usage("a stream has no files to leave out; drop the options that exclude"))
        }
        _ => Ok(()),
    }
}

/// Later patterns decide, so `layers` has the config file's settings and then the command line's.
pub(super) fn apply(backup: Backup, layers: &[BackupSettings; 2]) -> Result<Backup> {
    let is_set = |flag: fn(&BackupSettings) -> bool| layers.iter().any(flag);
    let markers = layers.iter().flat_map(|layer| &layer.exclude_if_present).map(|marker| {
        let (name, header) = marker.split_once(':').unwrap_or((marker, ""));
        Marker::new(name, header).map_err(|error| usage(format!("--exclude-if-present: {error}")))
    });
    let limit = layers.iter().rev().find_map(|layer| layer.exclude_larger_than);
    let backup =
        limit.and_then(|limit| limit.0).into_iter().fold(backup, Backup::exclude_larger_than);
    Ok(backup
        .exclude(patterns(layers.each_ref().map(|it| (&it.exclude_file, &it.exclude)))?)
        .exclude_ignoring_case(patterns(
            layers.each_ref().map(|it| (&it.iexclude_file, &it.iexclude)),
        )?)
        .exclude_if_present(markers.collect::<Result<_>>()?)
        .exclude_caches(is_set(|layer| layer.exclude_caches))
        .exclude_system(is_set(|layer| layer.exclude_system))
        .one_file_system(is_set(|layer| layer.one_file_system))
        .trust_times(is_set(|layer| layer.trust_times)))
}

fn patterns(layers: [(&Vec<PathBuf>, &Vec<String>); 2]) -> Result<Patterns> {
    let mut patterns = Patterns::default();
    for (files, given) in layers {
        files.iter().try_for_each(|file| patterns.add_file(file))?;
        given.iter().try_for_each(|pattern| patterns.add(pattern)).map_err(usage)?;
    }
    patterns.check_as_excludes().map_err(usage)?;
    Ok(patterns)
}
