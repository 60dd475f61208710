//! Gathers the threads of a group's call, and compares their arguments.

use warpwire_simt::event::{Call, Group, Payload};
use warpwire_simt::observer::Site;

use crate::finding::{Checked, Who, finding};
use crate::threads::Threads;

/// The calls that only some threads of their groups have begun.
#[derive(Default)]
pub(super) struct Gatherings(Vec<Gathering>);

struct Gathering {
    group: Group,
    come: u32,
    site: Site,
    /// The leader and its call, or until that comes the first thread.
    first: (u32, Call),
}

impl Gatherings {
    /// Returns the leader's call once the group is complete.
    pub(super) fn join(
        &mut self,
        threads: &Threads<'_>,
        (thread, site): (u32, Site),
        group: Group,
        call: Call,
    ) -> Checked<Option<Call>> {
        if group.size == 1 {
            return Ok(Some(call));
        }
        let Some(index) = self.0.iter().position(|other| other.group == group) else {
            self.0.push(Gathering { group, come: 1, site, first: (thread, call) });
            return Ok(None);
        };
        let gathering = &mut self.0[index];
        // The emulator itself reports threads that are at different calls.
        if let (true, Some(argument)) =
            (gathering.site == site, difference(&gathering.first.1, &call))
        {
            let who = |thread| Who(&threads.launch.task, threads.stamp(thread), site);
            return Err(finding!(
                "has found that the threads of a group differ in {argument}\n  {}\n  {}\n  \
                 all threads of a group make a call together, with the same arguments",
                who(gathering.first.0),
                who(thread)
            ));
        }
        if thread == group.leader {
            gathering.first = (thread, call);
        }
        gathering.come += 1;
        Ok((gathering.come == group.size).then(|| self.0.swap_remove(index).first.1))
    }
}

/// The first argument in which two calls differ.
fn difference(one: &Call, other: &Call) -> Option<&'static str> {
    let first =
        |differs: &[(bool, &'static str)]| differs.iter().find(|one| one.0).map(|one| one.1);
    match (one, other) {
        (Call::Transfer(one), Call::Transfer(other)) => {
            // Only the leader's value counts.
            let is_value = matches!(one.payload, Payload::Value | Payload::Word | Payload::Set);
            first(&[
                (one.context != other.context, "the context"),
                (one.peer != other.peer, "the peer"),
                (one.bytes != other.bytes, "the length"),
                (one.remote != other.remote, "the peer's memory"),
                (one.local != other.local && !is_value, "this rank's memory"),
                (
                    (one.signal, one.addend, one.weak) != (other.signal, other.addend, other.weak),
                    "the signal's add",
                ),
                (one.counter != other.counter, "the counter"),
            ])
        }
        (Call::Arrive(one, team), Call::Arrive(other, others)) => first(&[
            (one.index != other.index, "the barrier's index"),
            (one.kind != other.kind || team != others, "the barrier's team"),
            (one.contexts != other.contexts, "the barrier's contexts"),
        ]),
        (Call::Flush { context }, Call::Flush { context: other }) => {
            first(&[(context != other, "the context")])
        }
        (Call::Wait { signal, least }, Call::Wait { signal: other, least: goal }) => first(&[
            (signal != other, "the signal or counter"),
            (least != goal, "the value to wait for"),
        ]),
        (Call::Copy { to, from, bytes }, Call::Copy { to: target, from: source, bytes: size }) => {
            first(&[
                (bytes != size, "the length"),
                (from != source, "the source"),
                (to != target, "the target"),
            ])
        }
        _ => None,
    }
}
