//! `kill -9` of a daemon under load, and of commands that embed one.

mod actors;

use std::{
    io::Write,
    os::unix::process::ExitStatusExt,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
    time::Duration,
};

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedMutRandom};
use rustix::process::Signal;

use crate::harness::{Machine, Ran, noise, run, until};

const KILLS_PER_STORE: usize = 25;

/// Whether an object is being written, or was when its writer died.
fn has_unfinished(machine: &Machine) -> bool {
    let folders = machine.path("s").read_dir().into_iter().flatten().flatten();
    let mut files = folders.flat_map(|folder| folder.path().read_dir()).flatten().flatten();
    files.any(|file| file.file_name().to_string_lossy().starts_with(".unfinished-"))
}

/// Waits for a seeded moment, which is mostly in or just after a write, unless it `is_over` first.
fn await_moment(machine: &Machine, rng: &mut StdRng, mut is_over: impl FnMut() -> bool) {
    if rng.random_ratio(1, 4) {
        return thread::sleep(Duration::from_millis(rng.random_range(0..40)));
    }
    for _ in 0..rng.random_range(1..6) {
        for is_writing in [true, false] {
            while has_unfinished(machine) == is_writing && !is_over() {
                thread::sleep(Duration::from_micros(300));
            }
        }
    }
}

/// Returns how many of the kills cut a write short.
fn kill_daemons(seed: u64, kills: usize) -> usize {
    let (machine, mut rng) = (&Machine::with_store(), StdRng::seed_from_u64(seed));
    let (mut actors, mut torn) = (actors::cast(machine), 0);
    let mut server = machine.serve("--store s");
    for _ in 0..kills {
        let (is_killed, answers) = (&AtomicBool::new(false), &AtomicUsize::new(0));
        let at = &server.as_owner();
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for actor in &mut actors {
                let mut rng = StdRng::seed_from_u64(rng.random());
                let mut attempt = move |line: &str, input: &[u8]| {
                    let ran = run(&mut machine.command(&format!("{line} {at} --retries 0")), input);
                    answers.fetch_add(1, SeqCst);
                    (ran.status != Some(1) || !is_killed.load(SeqCst)).then(|| ran.exited(0))
                };
                threads.push(scope.spawn(move || {
                    while !is_killed.load(SeqCst) {
                        actor.act(machine, &mut rng, &mut attempt);
                    }
                }));
            }
            let has_panicked = || threads.iter().any(|thread| thread.is_finished());
            let enough = rng.random_range(1..6);
            until(|| answers.load(SeqCst) >= enough);
            await_moment(machine, &mut rng, has_panicked);
            is_killed.store(true, SeqCst);
            server.process.signal(Signal::KILL);
        });
        assert_eq!(server.process.0.wait().unwrap().signal(), Some(9), "{}", server.log());
        torn += usize::from(has_unfinished(machine));
        server = machine.serve("--store s");
        actors.iter_mut().for_each(|actor| actor.verify(machine, &server.as_owner()));
    }
    machine.feed(&format!("backup --name last - {}", server.as_owner()), b"content");
    server.stop();
    torn
}

/// Runs a command on the store, and kills it unless it is too quick.
fn attempt_embedded(machine: &Machine, rng: &mut StdRng, line: &str, input: &[u8]) -> Option<Ran> {
    let mut child = machine.command(&format!("{line} --store s")).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        await_moment(machine, rng, || child.try_wait().unwrap().is_some());
        child.kill().unwrap();
        child.wait_with_output().unwrap()
    });
    (output.status.signal() != Some(9)).then(|| Ran::from(output).exited(0))
}

/// Returns how many of the kills cut a write short. The first is of the command that makes the store.
fn kill_commands(seed: u64, kills: usize) -> usize {
    let (mut rng, first) = (StdRng::seed_from_u64(seed), noise(seed, 100_000));
    let mut machines = std::iter::repeat_with(Machine::new);
    let is_killed =
        |it: &Machine| attempt_embedded(it, &mut rng, "backup --name n -", &first).is_none();
    let machine = &machines.find(is_killed).unwrap();
    let mut torn = usize::from(has_unfinished(machine));
    machine.feed("backup --name n - --store s", &first);
    let mut actors = actors::cast(machine);
    for _ in 1..kills {
        // Some run to their end, so that the store has something to lose.
        let mut whole =
            |line: &str, input: &[u8]| Some(machine.feed(&format!("{line} --store s"), input));
        for _ in 0..3 {
            actors.choose_mut(&mut rng).unwrap().act(machine, &mut rng, &mut whole);
        }
        let (mut is_killed, mut moments) = (false, StdRng::seed_from_u64(rng.random()));
        while !is_killed {
            actors.choose_mut(&mut rng).unwrap().act(machine, &mut rng, &mut |line, input| {
                let ran = attempt_embedded(machine, &mut moments, line, input);
                is_killed = ran.is_none();
                ran
            });
        }
        torn += usize::from(has_unfinished(machine));
        actors.iter_mut().for_each(|actor| actor.verify(machine, "--store s"));
    }
    assert!(machine.ok("cat n --store s").stdout == first);
    torn
}

#[test]
fn a_killed_daemon_loses_nothing() {
    kill_daemons(0, 8);
}

#[test]
fn a_killed_command_loses_nothing() {
    kill_commands(0, 4);
}

#[test]
#[ignore = "takes minutes; tests/crash-campaign runs it"]
fn the_whole_campaign_loses_nothing() {
    let (daemons, commands) = (1..7, 7..9);
    let counts = [&daemons, &commands].map(|seeds| seeds.clone().count() * KILLS_PER_STORE);
    let torn = daemons.map(|seed| kill_daemons(seed, KILLS_PER_STORE)).sum::<usize>()
        + commands.map(|seed| kill_commands(seed, KILLS_PER_STORE)).sum::<usize>();
    let [daemons, commands] = counts;
    println!("{daemons} daemons and {commands} commands killed, {torn} in a write; nothing lost");
}
