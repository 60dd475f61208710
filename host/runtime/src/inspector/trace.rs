//! Chrome's trace format, which Perfetto opens.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use warpwire_abi::{Deed, Event, OpKind};

use super::snapshot::{self, Snapshot};
use crate::report;

/// Times count from midnight UTC: viewers keep them as floats, and files of one day can be merged.
const DAY_NS: u64 = 86_400_000_000_000;

#[derive(Serialize)]
struct Slice<'a> {
    ph: &'static str,
    name: &'static str,
    pid: usize,
    tid: usize,
    ts: f64,
    dur: f64,
    args: Arguments<'a>,
}

#[derive(Serialize)]
struct Arguments<'a> {
    context: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    route: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    signal: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    failed: bool,
}

/// The elements of a JSON array, one on each line.
struct List<'a>(&'a mut dyn Write, &'static str);

impl List<'_> {
    fn push(&mut self, element: &impl Serialize) -> io::Result<()> {
        self.0.write_all(std::mem::replace(&mut self.1, ",\n").as_bytes())?;
        Ok(serde_json::to_writer(&mut *self.0, element)?)
    }
}

pub(super) fn write(out: &mut dyn Write, ranks: &[Arc<Snapshot>]) -> io::Result<()> {
    let events = ranks.iter().flat_map(|rank| rank.events.iter().map(|(_, event)| event.began_ns));
    let failures = ranks.iter().flat_map(|rank| rank.failures.iter().map(|why| why.at_ns));
    let base = events.chain(failures).min().unwrap_or(0) / DAY_NS * DAY_NS;
    let lost: u64 = ranks.iter().map(|rank| rank.events_lost).sum();
    let micros = |ns: u64| ns as f64 / 1e3;
    write!(out, r#"{{"displayTimeUnit":"ns","baseTimeNanoseconds":{base},"eventsLost":{lost},"#)?;
    write!(out, r#""traceEvents":["#)?;
    let (mut list, mut tracks) = (List(out, "\n"), HashMap::new());
    // Viewers keep process and thread 0 for the kernel's idle task.
    for number in ranks.iter().map(|rank| rank.number).collect::<BTreeSet<_>>() {
        let args = json!({ "name": format!("rank {number}") });
        list.push(&json!({ "ph": "M", "name": "process_name", "pid": number + 1, "args": args }))?;
    }
    for rank in ranks {
        let (pid, comm) = (rank.number + 1, &rank.comm);
        for &(devcomm, event) in &rank.events {
            let Event { began_ns, ended_ns, block, thread, deed, .. } = event;
            let Some(&kind_of_op) = OpKind::ALL.get(deed.kind_of_op() as usize) else { continue };
            let fresh = tracks.len() + 1;
            // Calls in different directions overlap, so each has a track of its own.
            let calls = kind_of_op.is_call().then_some((kind_of_op as u32, event.peer));
            let tid = *tracks.entry((pid, comm, devcomm, block, thread, calls)).or_insert(fresh);
            if tid == fresh {
                let track = match kind_of_op {
                    OpKind::Collective => "collectives".to_owned(),
                    OpKind::Send => format!("sends to rank {}", event.peer),
                    OpKind::Recv => format!("receives from rank {}", event.peer),
                    _ => format!("block {block}, thread {thread}"),
                };
                let name = format!("{comm} devcomm {devcomm}, {track}");
                let args = json!({ "name": name });
                list.push(&json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args }))?;
            }
            let (ts, dur) = (micros(began_ns - base), micros(ended_ns.saturating_sub(began_ns)));
            let call = report::call_name(deed.line()).filter(|_| kind_of_op.is_call());
            let (name, args) =
                (call.unwrap_or(snapshot::name(kind_of_op)), arguments(rank, kind_of_op, event));
            list.push(&Slice { ph: "X", name, pid, tid, ts, dur, args })?;
        }
        for why in &rank.failures {
            let (name, ts) = (format!("rank {} failed", why.peer), micros(why.at_ns - base));
            let args = json!({ "comm": comm, "reason": why.reason });
            list.push(
                &json!({ "ph": "i", "s": "p", "name": name, "pid": pid, "ts": ts, "args": args }),
            )?;
        }
    }
    writeln!(list.0, "\n]}}")
}

fn arguments(rank: &Snapshot, kind_of_op: OpKind, event: Event) -> Arguments<'_> {
    let Event { deed, context, peer, detail, .. } = event;
    let route = rank.routes.get(usize::from(peer)).map(String::as_str);
    Arguments {
        context,
        line: (!kind_of_op.is_call()).then_some(deed.line()),
        peer: route.map(|_| peer),
        route,
        bytes: (kind_of_op < OpKind::Signal || kind_of_op.is_call()).then_some(detail),
        index: matches!(kind_of_op, OpKind::WaitSignal | OpKind::WaitCounter | OpKind::Barrier)
            .then_some(detail),
        signal: deed.has(Deed::SIGNALS),
        failed: deed.has(Deed::FAILED),
    }
}
