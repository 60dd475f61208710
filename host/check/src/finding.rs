//! What the checker finds, in the words of the contract.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use warpwire_simt::Scope;
use warpwire_simt::observer::Site;

use crate::access::{Access, Action, Class, Knows, scope_between};
use crate::progress::Stamp;
use crate::task::{Task, WindowName};

/// A whole report. Its first line follows the name of the rank that has found it.
pub(crate) struct Finding(pub(crate) Box<str>);

pub(crate) type Checked<T = ()> = Result<T, Finding>;

macro_rules! finding {
    ($($text:tt)*) => { $crate::finding::Finding(format!($($text)*).into()) };
}
pub(crate) use finding;

/// How a report names some memory.
#[derive(Clone)]
pub enum Label {
    /// A rank's part of a window.
    Window {
        /// The window's.
        name: Arc<str>,
        /// Whose part it is.
        rank: usize,
        /// The size of its elements.
        element: usize,
    },
    /// A buffer.
    Buffer {
        /// Where the program made it.
        made: Site,
        /// The size of its elements.
        element: usize,
    },
    /// A block's shared memory.
    Shared,
    /// A devcomm's own state.
    DevComm,
}

impl Label {
    fn describe(&self, bytes: &Range<usize>) -> String {
        let (element, memory) = match self {
            Self::Window { name, rank, element } => {
                (*element, format!("window {name:?} on rank {rank}"))
            }
            Self::Buffer { made, element } => {
                (*element, format!("the buffer that was made at {made}"))
            }
            Self::Shared => (1, "shared memory".into()),
            Self::DevComm => (1, "a devcomm".into()),
        };
        let (unit, start, end) = (
            if element == 1 { "byte" } else { "element" },
            bytes.start / element,
            bytes.end.div_ceil(element),
        );
        match end - start {
            1 => format!("{unit} {start} of {memory}"),
            _ => format!("{unit}s {start}..{end} of {memory}"),
        }
    }
}

/// A thread, and its place in the source.
pub(crate) struct Who<'a>(pub(crate) &'a Task, pub(crate) Stamp, pub(crate) Site);

impl fmt::Display for Who<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(Task { rank, caller, kernel }, stamp, site) = self;
        let (block, thread) = (stamp.block, stamp.thread());
        match kernel {
            None if stamp.stream.number == 0 => write!(f, "the host of rank {rank}, at {caller}"),
            None => write!(f, "a stream of rank {rank}, for the call at {caller}"),
            Some(kernel) => match kernel.call {
                None => write!(
                    f,
                    "rank {rank}, block {block}, thread {thread}, in `{}` at {site}",
                    kernel.name
                ),
                Some(call) => {
                    write!(
                        f,
                        "rank {rank}, in `{call}` at {caller} (block {block}, thread {thread}, at {site})"
                    )
                }
            },
        }
    }
}

impl Access {
    pub(crate) fn who(&self) -> Who<'_> {
        Who(&self.origin.task, self.stamp(), self.origin.site)
    }

    fn deed(&self) -> String {
        let (class, verb) =
            (self.origin.class, if self.origin.class.writes() { "writes" } else { "reads" });
        match self.origin.action {
            Action::Plain if class.writes() => "a store".into(),
            Action::Plain => "a load".into(),
            Action::Copy => format!("a copy {verb}"),
            Action::Atomic => {
                format!("an atomic of `Scope::{:?}` {verb}", class.scope().unwrap_or(Scope::System))
            }
            Action::RemoteAtomic => "a remote atomic".into(),
            Action::Bulk => format!("a bulk copy {verb}"),
            Action::Put { .. } => format!("a put {verb}"),
            Action::Get { .. } => format!("a get {verb}"),
            Action::Add => "an add".into(),
            Action::Set => "a set".into(),
            Action::Reset => "a reset".into(),
            Action::Wait => "a wait".into(),
            Action::Queue { .. } => match class {
                Class::Write => "a call that is promised to one thread".into(),
                Class::AtomicWrite(Scope::Block) => "a call that is promised to one block".into(),
                _ => "a call".into(),
            },
            Action::Barrier { .. } => "an arrival".into(),
        }
    }

    /// What would show that it is over, if it is asynchronous.
    fn awaits(&self) -> Option<String> {
        Some(match (self.origin.action, self.origin.class.writes()) {
            (Action::Put { context }, true) => format!(
                "a put is visible only after a wait for a signal that covers it, which is its own or a later one on context \
                 {context} to the same peer, or after a barrier that covers that context (rules 2 and 6). Neither a flush nor \
                 the end of a kernel shows that it has arrived"
            ),
            (Action::Put { context }, false) => format!(
                "a put's source can be reused only after a flush of context {context}, or its counter's tick (rules 3 and 4)"
            ),
            (Action::Get { context }, true) => {
                format!(
                    "a get's result can be read only after a flush of context {context} (rule 3)"
                )
            }
            (Action::Get { context }, false) => {
                format!(
                    "a get may read its source until a flush of context {context} (rule 3), so flush before telling the peer"
                )
            }
            (Action::Bulk, _) => {
                "a bulk copy uses its buffer until `wait`, and a store its target until `flush`"
                    .into()
            }
            (Action::Add | Action::Set, _) => "no add or set may be in flight during a reset, nor during another sender's set, so \
                                               wait for it first (rule 5)".into(),
            (Action::RemoteAtomic, _) => "a remote atomic is atomic only with other remote atomics (rule 12)".into(),
            _ => return None,
        })
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.deed(), self.who())
    }
}

/// Two accesses that conflict, in the order in which the checker has met them.
#[derive(Clone)]
pub(crate) struct Pair {
    pub(crate) accesses: [Access; 2],
    pub(crate) label: Label,
    pub(crate) bytes: Range<usize>,
}

impl Pair {
    /// The report of a race for want of `step`.
    pub(crate) fn lacking(&self, step: impl fmt::Display) -> Finding {
        let [earlier, later] = &self.accesses;
        let what = match later.origin.action {
            Action::Queue { context } => format!("that `shared_by` is broken on context {context}"),
            Action::Barrier { index } => format!("that two groups use barrier {index} at once"),
            Action::Add | Action::Set | Action::Reset if matches!(self.label, Label::DevComm) => {
                "a race on a signal or counter".into()
            }
            _ => format!("a race on {}", self.label.describe(&self.bytes)),
        };
        finding!("has found {what}\n  {earlier}\n  {later}\n  {step}")
    }

    /// The report of a race, given what the thread of the later access `knows`.
    pub(crate) fn race(&self, knows: &impl Knows) -> Finding {
        let [earlier, later] = &self.accesses;
        let (first, second) = (earlier.stamp(), later.stamp());
        let mut steps = Vec::from_iter(earlier.awaits());
        if knows.has_passed(&first) {
            return self.lacking(steps.pop().unwrap_or_else(|| RELEASED.into()));
        }
        // Nothing says which was meant to come first.
        steps.extend(later.awaits().filter(|step| !steps.contains(step)));
        let (apart, classes) =
            (scope_between(&first, &second), [earlier.origin.class, later.origin.class]);
        let order = match classes.map(Class::scope) {
            [Some(one), Some(other)]
                if later.origin.action == Action::Atomic
                    && earlier.origin.action == Action::Atomic =>
            {
                match (one as u8).min(other as u8) < apart as u8 {
                    true => format!(
                        "atomics exclude each other only within their scopes, and these need `Scope::{apart:?}`"
                    ),
                    false => "atomics exclude each other only if they have the same size".into(),
                }
            }
            _ => format!("neither is earlier than the other: {}", ordering_step(&first, &second)),
        };
        steps.insert(0, order);
        if apart == Scope::System
            && self.accesses.iter().all(|one| one.origin.task.is_the_librarys())
        {
            steps.push("both are in warpwire's kernels, so see whether the ranks make the same calls, with the same arguments".into());
        }
        self.lacking(steps.join("\n  "))
    }
}

pub(crate) const BULK_ORDER: &str = "a bulk store follows only what came before the buffer's last load, or its first store since a wait";

const RELEASED: &str = "`released` is broken: after the store, synchronise the group and make a release fence at system scope";

/// What would order two threads.
fn ordering_step(one: &Stamp, other: &Stamp) -> &'static str {
    let by_host = one.stream.number == 0 || other.stream.number == 0;
    match scope_between(one, other) {
        Scope::Block => {
            "synchronise a group that has both threads. A shuffle or a ballot orders no memory"
        }
        Scope::Gpu if one.same_launch(other) => {
            "order the blocks with a signal, or with a release and an acquire of `Scope::Gpu`"
        }
        Scope::Gpu if by_host => "synchronise the stream that uses this memory first",
        Scope::Gpu => {
            "they are on different streams, so synchronise one before enqueueing on the other"
        }
        _ if by_host => {
            "order the ranks with a signal or a barrier, and synchronise the stream that has it"
        }
        _ => "order the ranks with a signal or a barrier",
    }
}

/// Reports that `theirs` has accessed a window of this rank for which `ours`, the same launch here, has another.
pub(crate) fn compare_windows(ours: &Task, theirs: &Task) -> Checked {
    let (Some(own), Some(other)) = (&ours.kernel, &theirs.kernel) else { return Ok(()) };
    if own.turn != other.turn || own.call.is_some() || own.views == other.views {
        return Ok(());
    }
    for &(peer, index, site) in other.reached.lock().iter() {
        let WindowName { id, name } = &other.views[index];
        if let (true, Some(instead)) =
            (peer == ours.rank && !own.windows.contains(id), own.views.get(index))
        {
            let (kernel, rank, instead) = (own.name, theirs.rank, &instead.name);
            return Err(finding!(
                "has found that the ranks pass different windows to `{kernel}`\n  \
                 rank {rank} passes {name:?} at {}, and accesses it on rank {peer} at {site}\n  \
                 rank {peer} passes {instead:?} in its place at {}\n  \
                 a view names the same window on every rank",
                theirs.caller,
                ours.caller
            ));
        }
    }
    Ok(())
}
