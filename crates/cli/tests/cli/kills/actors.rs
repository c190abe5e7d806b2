//! Users who keep a store busy, and remember what it has acknowledged.

use std::{collections::BTreeMap, ops::RangeInclusive};

use rand::{Rng, rngs::StdRng};

use crate::harness::{Machine, Ran, noise};

/// Runs a command with this input. Gives nothing if a kill cut it short.
pub(super) type Attempt<'a> = dyn FnMut(&str, &[u8]) -> Option<Ran> + 'a;

pub(super) trait Actor: Send {
    fn act(&mut self, machine: &Machine, rng: &mut StdRng, attempt: &mut Attempt);

    /// Checks the store that the options `at` reach, and learns what became of the last attempt.
    fn verify(&mut self, machine: &Machine, at: &str);
}

/// Sets the store `s` up for them.
pub(super) fn cast(machine: &Machine) -> Vec<Box<dyn Actor>> {
    let mut actors: Vec<Box<dyn Actor>> =
        vec![Box::new(Cron), Box::new(Owner { generations: 1..=1, keep_last: 1000..=1000 })];
    for tenant in ["db", "mail", "tree"] {
        machine.ok(&format!("tenant add {tenant} --out {tenant}.id --store s"));
        actors.push(Box::new(Agent { tenant, versions: 0, kept: BTreeMap::new(), unsure: None }));
    }
    machine.ok("tenant retain db --keep-last 1000 --store s");
    actors
}

/// Backs up and forgets. Each snapshot is tagged with its version.
struct Agent {
    tenant: &'static str,
    versions: u64,
    /// The ids, by version.
    kept: BTreeMap<u64, String>,
    unsure: Option<u64>,
}

impl Agent {
    /// Makes data that is partly shared with other tenants, partly like other versions, and partly
    /// new. Some versions fill several containers.
    fn content(&self, version: u64) -> Vec<u8> {
        let own = self.tenant.bytes().map(u64::from).sum::<u64>() << 32;
        let mut similar = noise(own, 200_000);
        similar.iter_mut().skip(version as usize).step_by(5000).for_each(|byte| *byte ^= 1);
        let new = noise(own + version, if version % 8 == 3 { 5 << 20 } else { 50_000 });
        [noise(0, 100_000), similar, new].concat()
    }

    fn is_tree(&self) -> bool {
        self.tenant == "tree"
    }
}

impl Actor for Agent {
    fn act(&mut self, machine: &Machine, _: &mut StdRng, attempt: &mut Attempt) {
        let tenant = self.tenant;
        if self.kept.len() > 2 {
            let (version, id) = self.kept.pop_first().unwrap();
            let forgotten = attempt(&format!("forget {id} --tenant {tenant}"), b"");
            self.unsure = forgotten.is_none().then_some(version);
            return;
        }
        self.versions += 1;
        let (version, content) = (self.versions, self.content(self.versions));
        let line = format!("backup --json --tenant {tenant} --name data --tag {version}");
        let saved = if self.is_tree() {
            machine.write("tree/file", content);
            attempt(&format!("{line} tree"), b"")
        } else {
            attempt(&format!("{line} -"), &content)
        };
        self.unsure = saved.is_none().then_some(version);
        self.kept.extend(saved.map(|ran| (version, ran.json()["id"].as_str().unwrap().into())));
    }

    fn verify(&mut self, machine: &Machine, at: &str) {
        let (at, mut listed) = (format!("{at} --tenant {}", self.tenant), BTreeMap::new());
        for snapshot in machine.json(&format!("snapshots {at}")).as_array().unwrap() {
            let version = snapshot["tags"][0].as_str().unwrap().parse().unwrap();
            let id = snapshot["id"].as_str().unwrap().to_owned();
            let path = if self.is_tree() { "tree/file" } else { "" };
            assert!(machine.ok(&format!("cat {id} {path} {at}")).stdout == self.content(version));
            assert_eq!(listed.insert(version, id), None, "it is listed twice");
        }
        self.kept.extend(self.unsure.take().and_then(|it| Some((it, listed.get(&it)?.clone()))));
        assert_eq!(listed, self.kept, "the snapshots of {}", self.tenant);
    }
}

struct Cron;

impl Actor for Cron {
    fn act(&mut self, _: &Machine, rng: &mut StdRng, attempt: &mut Attempt) {
        attempt(["gc --now", "gc --now --max-waste 0", "optimize"][rng.random_range(0..3)], b"");
    }

    fn verify(&mut self, machine: &Machine, at: &str) {
        machine.ok(&format!("check {at}"));
    }
}

/// Rotates the key and changes the policy. Each range is from the acknowledged to the attempted.
struct Owner {
    generations: RangeInclusive<u64>,
    keep_last: RangeInclusive<u64>,
}

impl Actor for Owner {
    fn act(&mut self, _: &Machine, rng: &mut StdRng, attempt: &mut Attempt) {
        let (range, line) = match (rng.random(), self.keep_last.end() + 1) {
            (true, _) => (&mut self.generations, "key rotate".into()),
            (false, next) => (&mut self.keep_last, format!("tenant retain db --keep-last {next}")),
        };
        let next = range.end() + 1;
        *range = attempt(&line, b"").map_or(*range.start(), |_| next)..=next;
    }

    fn verify(&mut self, machine: &Machine, at: &str) {
        let (store, tenants) =
            (machine.json(&format!("key verify {at}")), machine.json(&format!("tenant list {at}")));
        let db = tenants.as_array().unwrap().iter().find(|it| it["name"] == "db").unwrap();
        for (range, found) in [
            (&mut self.generations, store["generations"].as_array().unwrap().len() as u64),
            (&mut self.keep_last, db["retention"]["keep-last"].as_u64().unwrap()),
        ] {
            assert!(range.contains(&found), "{found} is not in {range:?}");
            *range = found..=found;
        }
    }
}
