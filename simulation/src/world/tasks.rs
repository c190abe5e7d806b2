//! Runs many tasks on one thread, in an order that the seed chooses.
//!
//! The product's calls block, so each task is a coroutine with a stack of its own. A job of the core
//! can therefore be set aside at any OCall, with its locks held, just as a thread can.

use std::{
    cell::{Cell, RefCell},
    fmt, mem,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    rc::Rc,
    time::Duration,
};

use generator::{Generator, Gn};

use super::{clock, dice, tally};

/// A round that takes more steps makes no progress. The report shows how many real ones take.
const MOST_STEPS_IN_A_ROUND: u64 = 1_000_000;
const STACK_WORDS: usize = (2 << 20) / size_of::<usize>();
const LONGEST_STEP_MICROS: u64 = 400;

type Condition = Box<dyn Fn() -> bool>;
type Work = Box<dyn FnOnce()>;
type Coroutine = Generator<'static, (), ()>;

/// A task can go on once either holds.
#[derive(Default)]
struct Wait {
    time: Option<Duration>,
    condition: Option<Condition>,
}

struct Task {
    name: Rc<str>,
    body: Coroutine,
    /// Present until its first turn.
    work: Option<Work>,
    wait: Wait,
}

/// How the seed has the scheduler behave.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scheduling {
    /// The chance that the task which ran last runs again.
    pub(crate) stickiness: f64,
    /// The chance that a task is held up for long, so that whole operations pass it.
    pub(crate) stalls: f64,
}

thread_local! {
    static SPAWNED: RefCell<Vec<Task>> = RefCell::default();
    /// Mapping a stack costs more than most jobs do.
    static IDLE_BODIES: RefCell<Vec<Coroutine>> = RefCell::default();
    /// A generator takes only values that are `Send`, so a task gets its work through this.
    static NEXT_WORK: Cell<Option<Work>> = const { Cell::new(None) };
    /// For the same reason, a task leaves what it waits for here.
    static NEXT_WAIT: Cell<Option<Wait>> = const { Cell::new(None) };
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
    static RUNNING: RefCell<Rc<str>> = RefCell::new("the scheduler".into());
    static STEPS: Cell<u64> = const { Cell::new(0) };
    static FAILURE: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Tells when a task has ended.
pub(crate) struct Handle(Rc<Cell<bool>>);

impl Handle {
    pub(crate) fn join(self) {
        wait_until(move || self.0.get());
    }
}

/// Ends the run as a failure, and never returns.
macro_rules! fail {
    ($($reason:tt)*) => { $crate::world::tasks::abort(format_args!($($reason)*)) };
}
pub(crate) use fail;

/// Ends the run as a failure unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($reason:tt)*) => {
        if !$holds {
            $crate::world::tasks::abort(format_args!($($reason)*))
        }
    };
}
pub(crate) use ensure;

/// Runs `main` and all that it spawns, until all have ended or any fails.
pub(crate) fn run(scheduling: Scheduling, main: impl FnOnce() + 'static) -> Result<(), String> {
    spawn("main", main);
    let (mut tasks, mut ready, mut last) = (Vec::new(), Vec::new(), 0);
    while FAILURE.with_borrow(Option::is_none) {
        SPAWNED.with_borrow_mut(|spawned| tasks.append(spawned));
        if tasks.is_empty() {
            break;
        }
        ready.clear();
        ready.extend((0..tasks.len()).filter(|&place| tasks[place].wait.is_over()));
        if !(ready.contains(&last) && dice::chance(scheduling.stickiness)) {
            match dice::pick(&ready) {
                Some(&place) => last = place,
                None => {
                    skip_idle_time(&tasks);
                    continue;
                }
            }
        }
        clock::advance(Duration::from_micros(dice::range(1..=LONGEST_STEP_MICROS)));
        if dice::chance(scheduling.stalls) {
            let stall = Duration::from_millis(dice::one_of([10, 100, 1000]));
            tasks[last].wait = Wait { time: Some(clock::elapsed() + stall), condition: None };
        } else if let Some(wait) = tasks[last].resume() {
            tasks[last].wait = wait;
        } else {
            IDLE_BODIES.with_borrow_mut(|idle| idle.push(tasks.remove(last).body));
        }
    }
    let Some(failure) = FAILURE.take() else { return Ok(()) };
    // Unwinding them would run the product's destructors on a store that is known to be wrong.
    mem::forget((tasks, SPAWNED.take()));
    Err(failure)
}

fn skip_idle_time(tasks: &[Task]) {
    match tasks.iter().filter_map(|task| task.wait.time).min() {
        Some(next) => clock::advance(next.saturating_sub(clock::elapsed())),
        None => {
            let names: Vec<_> = tasks.iter().map(|task| &task.name).collect();
            record_failure(format_args!("no progress: all of {names:?} wait for each other"));
        }
    }
}

impl Wait {
    fn is_over(&self) -> bool {
        self.time.is_some_and(|time| time <= clock::elapsed())
            || self.condition.as_ref().is_some_and(|holds| holds())
    }
}

impl Task {
    /// Gives the task a turn. Returns what it then waits for, or nothing if it has ended.
    fn resume(&mut self) -> Option<Wait> {
        RUNNING.set(self.name.clone());
        NEXT_WORK.set(self.work.take());
        IS_INSIDE.set(true);
        self.body.resume();
        IS_INSIDE.set(false);
        NEXT_WAIT.take()
    }
}

/// The body of every coroutine.
fn do_next_work() {
    // The hook has recorded a panic as the run's failure by the time that it is caught.
    NEXT_WORK.take().and_then(|work| catch_unwind(AssertUnwindSafe(work)).ok());
}

pub(crate) fn spawn(name: impl Into<Rc<str>>, work: impl FnOnce() + 'static) -> Handle {
    let mut body = match IDLE_BODIES.with_borrow_mut(Vec::pop) {
        Some(mut body) => {
            body.init_code(do_next_work);
            body
        }
        None => Gn::new_opt(STACK_WORDS, do_next_work),
    };
    // `co_yield_with` leaves only a generator that has local data, whatever that is.
    body.set_local_data(ptr::dangling_mut());
    let has_ended = Rc::new(Cell::new(false));
    let handle = Handle(has_ended.clone());
    let work: Option<Work> = Some(Box::new(move || {
        work();
        has_ended.set(true);
    }));
    let wait = Wait { time: Some(Duration::ZERO), condition: None };
    SPAWNED.with_borrow_mut(|spawned| spawned.push(Task { name: name.into(), body, work, wait }));
    handle
}

/// Whether a task is running on this thread.
pub(crate) fn is_inside() -> bool {
    IS_INSIDE.get()
}

/// The name of the task that is running.
pub(crate) fn current() -> Rc<str> {
    RUNNING.with_borrow(Rc::clone)
}

fn suspend(wait: Wait) {
    if is_inside() {
        NEXT_WAIT.set(Some(wait));
        generator::co_yield_with(());
    }
}

/// Lets any other task run first.
pub(crate) fn pause() {
    sleep(Duration::ZERO);
}

pub(crate) fn sleep(span: Duration) {
    count_step();
    suspend(Wait { time: Some(clock::elapsed() + span), condition: None });
}

/// Sleeps, but no longer than until `condition` holds.
pub(crate) fn sleep_unless(span: Duration, condition: impl Fn() -> bool + 'static) {
    count_step();
    suspend(Wait { time: Some(clock::elapsed() + span), condition: Some(Box::new(condition)) });
}

/// Returns at a moment when `condition` holds.
pub(crate) fn wait_until(condition: impl Fn() -> bool + 'static) {
    let condition = Rc::new(condition);
    // A stall may come between the end of the wait and the task's turn.
    while !condition() {
        let condition = condition.clone();
        count_step();
        suspend(Wait { time: None, condition: Some(Box::new(move || condition())) });
    }
}

/// Counts a turn or a storage operation. Since those count too, a loop that never yields is caught.
pub(crate) fn count_step() {
    STEPS.set(STEPS.get() + 1);
    if STEPS.get() > MOST_STEPS_IN_A_ROUND && is_inside() {
        fail!("no progress: the round is not over after {MOST_STEPS_IN_A_ROUND} steps");
    }
}

pub(crate) fn end_round() {
    let steps = STEPS.replace(0);
    tally::update(|tally| {
        tally.steps += steps;
        tally.longest_round = tally.longest_round.max(steps);
    });
}

/// Only the first failure is kept, since any other is likely to follow from it.
pub(crate) fn record_failure(reason: fmt::Arguments<'_>) {
    let failure = format!("{}: {reason}", current());
    FAILURE.with_borrow_mut(|first| _ = first.get_or_insert(failure));
}

/// The task is never resumed, so this works from any depth of the product's code.
pub(crate) fn abort(reason: fmt::Arguments<'_>) -> ! {
    record_failure(reason);
    suspend(Wait::default());
    unreachable!("outside any task: {reason}")
}
