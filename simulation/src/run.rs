//! One run: from a seed to its report, on a thread of its own.

use std::{
    cell::{Cell, RefCell},
    fmt, panic,
    rc::Rc,
    sync::{Once, mpsc},
    thread,
    time::Duration,
};

use tracing_subscriber::util::SubscriberInitExt;

use crate::{
    audit::audit,
    client::{identity::Identity, owner},
    disaster,
    plan::Plan,
    round::{self, Cast},
    site::{outcome::require, supervisor::Site},
    workload::{
        data::Generator,
        model::Serial,
        worker::{Scene, Worker},
    },
    world::{
        dice,
        tally::{self, Tally, Work},
        tasks::{self, Scheduling, fail},
        trace::{self, TraceDigest, note},
    },
};

/// Steps cannot count a loop that neither calls the host nor touches the storage. This is over a
/// thousand times what a run takes, and only turns such a hang into a failure that names its seed.
const LONGEST_RUN: Duration = Duration::from_secs(600);

type Script = fn(&Rc<Cast>);

/// What a run that kept every promise has done.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// Its faults and its operations.
    pub tally: Tally,
    /// The same for every run of its seed.
    pub trace: TraceDigest,
}

/// A broken promise. It displays with the command that replays it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The seed of the run.
    pub seed: u64,
    /// Who noticed it, and what was wrong.
    pub reason: String,
    /// The trace up to that moment.
    pub trace: TraceDigest,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, reason, trace } = self;
        writeln!(f, "seed {seed} failed, {trace}: {reason}")?;
        write!(
            f,
            "replay it with: cargo run --release -p sealstore-simulation -- --seed {seed} --trace"
        )
    }
}

impl std::error::Error for Failure {}

/// Runs the simulation that `seed` stands for. With `shows_trace`, it prints the trace as it goes.
pub fn run(seed: u64, shows_trace: bool) -> Result<Report, Failure> {
    run_script(seed, shows_trace, |cast| {
        let rounds = cast.scene.site.plan.rounds;
        for number in 1..=rounds {
            round::play(cast);
            audit(cast, number == rounds);
        }
        if dice::chance(0.5) {
            disaster::strike(&cast.scene);
        }
    })
}

/// Runs `script` on a new store that has its tenants.
pub(crate) fn run_script(seed: u64, shows_trace: bool, script: Script) -> Result<Report, Failure> {
    catch_panics();
    loop {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || sender.send(attempt(seed, shows_trace, script)));
        match receiver.recv_timeout(LONGEST_RUN) {
            Ok(Some(ended)) => return ended,
            Ok(None) => {}
            Err(error) => {
                let reason = format!("the run hangs, or its thread has died: {error}");
                return Err(Failure { seed, reason, trace: TraceDigest::default() });
            }
        }
    }
}

/// Gives nothing if the run has to begin again; see [`owner::set_up`].
fn attempt(seed: u64, shows_trace: bool, script: Script) -> Option<Result<Report, Failure>> {
    dice::seed(seed);
    let scheduling = Scheduling {
        stickiness: dice::one_of([0.0, 0.5, 0.95]),
        stalls: dice::one_of([0.0, 0.001, 0.005]),
    };
    let is_void = Rc::new(Cell::new(false));
    let own = is_void.clone();
    let ended = tasks::run(scheduling, move || {
        let site = Site::open(Plan::draw(), owner::public_key());
        let generator = RefCell::new(Generator::new(site.plan.scale.clone()));
        let scene = Rc::new(Scene { site: site.clone(), model: RefCell::default(), generator });
        match owner::set_up(&scene.client(&Identity::owner())) {
            Ok(true) => play(scene, shows_trace, script),
            Ok(false) => own.set(true),
            Err(stop) => fail!("cannot set the store up: {stop:?}"),
        }
        site.close();
    });
    let trace = trace::digest();
    let report = ended.map(|()| Report { tally: tally::take(), trace });
    (!is_void.get()).then(|| report.map_err(|reason| Failure { seed, reason, trace }))
}

fn play(scene: Rc<Scene>, shows_trace: bool, script: Script) {
    let _product_log = shows_trace.then(|| {
        trace::show();
        tracing_subscriber::fmt().without_time().finish().set_default()
    });
    let (plan, owner) = (&scene.site.plan, Identity::owner());
    note!("{plan:?}");
    let version = require(Work::SetPolicy, owner::set_policy(&scene.client(&owner), plan.terms));
    scene.model.borrow_mut().policy = Serial { acknowledged: version, unanswered: 0 };
    scene.model.borrow_mut().key_header = Serial { acknowledged: 1, unanswered: 0 };
    let workers = (0..plan.clients).map(|number| Worker::new(scene.clone(), number)).collect();
    let (offsite, damage) = Default::default();
    script(&Rc::new(Cast { scene: scene.clone(), workers, owner, offsite, damage }));
}

/// The host turns a panic into an I/O error, which a fault could excuse. The hook sees it first.
fn catch_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if tasks::is_inside() {
                tasks::record_failure(format_args!("{panic}"));
            }
            earlier(panic);
        }));
    });
}
