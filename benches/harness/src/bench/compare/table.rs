//! Puts each of our rows beside the peer's best and the floor.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::contest::Contest;
use super::sides::Baseline;
use crate::bench::report::{Report, Row};
use crate::console;
use crate::ranks::name_of;

/// All that one run found.
#[derive(Default, Serialize)]
pub(super) struct Comparison {
    pub(super) device: String,
    pub(super) rows: Vec<Line>,
    /// By contest: all the rows of both sides, as they reported them.
    reports: BTreeMap<String, Reports>,
    /// What did not run, and why.
    pub(super) failures: Vec<String>,
}

#[derive(Serialize)]
struct Reports {
    warpwire: Report,
    peer: Option<Baseline>,
}

#[derive(Serialize)]
pub(super) struct Line {
    pub(super) contest: String,
    pub(super) arrangement: String,
    #[serde(flatten)]
    pub(super) ours: Row,
    pub(super) peer: Option<Rival>,
    pub(super) floor: Option<Row>,
}

/// The best of a peer's ways to do the same work.
#[derive(Serialize)]
pub(super) struct Rival {
    pub(super) name: String,
    parameters: BTreeMap<String, usize>,
    pub(super) value: f64,
    /// Our speed over the peer's. Below 1, we lose.
    speedup: f64,
}

impl Comparison {
    pub(super) fn add(&mut self, contest: Contest, warpwire: Report, peer: Option<Baseline>) {
        let (name, plan) = (name_of(&contest), contest.plan());
        let arrangement = match warpwire.setup.emulated() {
            true => format!("{} on the emulator", plan.ranks),
            false => plan.arrangement(),
        };
        for work in plan.works {
            for ours in warpwire.rows.iter().filter(|row| row.name == work.row) {
                let floor = work.floor.and_then(|(floor, _)| best(&warpwire.rows, floor, ours));
                let rival = peer.as_ref().and_then(|Baseline { peer, rows }| {
                    let theirs @ Row { parameters, value, .. } = best(rows, work.row, ours)?;
                    let speedup = speed(ours) / speed(theirs);
                    Some(Rival {
                        name: peer.clone(),
                        parameters: parameters.clone(),
                        value: *value,
                        speedup,
                    })
                });
                self.rows.push(Line {
                    contest: name.clone(),
                    arrangement: arrangement.clone(),
                    ours: ours.clone(),
                    peer: rival,
                    floor: floor.cloned(),
                });
            }
        }
        self.device = warpwire.setup.model();
        self.reports.insert(name, Reports { warpwire, peer });
    }
}

/// The fastest row called `name` that contradicts `like` in nothing.
fn best<'a>(rows: &'a [Row], name: &str, like: &Row) -> Option<&'a Row> {
    let agrees =
        |(key, value): (&String, &usize)| like.parameters.get(key).is_none_or(|ours| ours == value);
    let fits = |row: &&Row| {
        row.name == name
            && row.unit == like.unit
            && row.value > 0.0
            && row.parameters.iter().all(agrees)
    };
    rows.iter().filter(fits).max_by(|a, b| speed(a).total_cmp(&speed(b)))
}

fn speed(row: &Row) -> f64 {
    if row.unit.ends_with("/s") { row.value } else { row.value.recip() }
}

/// With three digits or more.
pub(super) fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&least| value < least).count();
    format!("{value:.decimals$}")
}

pub(super) fn size(bytes: f64) -> String {
    console::bytes(bytes).replace(".0", "")
}

impl Line {
    fn cells(&self) -> [String; 8] {
        let Row { name, parameters, value, unit } = &self.ours;
        let details = parameters.iter().map(|(key, &value)| match key.as_str() {
            "bytes" => format!(" {}", size(value as f64)),
            _ => format!(" {key}={value}"),
        });
        let of_peer = |cell: fn(&Rival) -> String| self.peer.as_ref().map_or("-".to_owned(), cell);
        [
            std::iter::once(name.clone()).chain(details).collect(),
            unit.clone(),
            figure(*value),
            of_peer(|peer| figure(peer.value)),
            self.floor.as_ref().map_or("-".to_owned(), |floor| figure(floor.value)),
            of_peer(|peer| {
                format!("{:.2}{}", peer.speedup, if peer.speedup < 1.0 { " lost" } else { "" })
            }),
            of_peer(|peer| peer.name.clone()),
            self.arrangement.clone(),
        ]
    }
}

/// Markdown, which is aligned so that a terminal can show it too.
impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let head = [
            "Work",
            "Unit",
            "warpwire",
            "Peer",
            "Floor",
            "Speed-up",
            "Against",
            "Ranks on both sides",
        ];
        let mut table = vec![head.map(str::to_owned)];
        table.extend(self.rows.iter().map(|line| line.cells().map(|cell| escaped(&cell))));
        let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max();
        let widths: [_; 8] = std::array::from_fn(|column| width(column).unwrap_or(0));
        table.insert(1, widths.map(|width| "-".repeat(width)));

        writeln!(f, "On {}, at system scope, with the results checked.\n", escaped(&self.device))?;
        for row in table {
            row.iter().zip(widths).try_for_each(|(cell, width)| write!(f, "| {cell:width$} "))?;
            writeln!(f, "|")?;
        }
        writeln!(f, "\nA peer's figure is the best of the ways that its harness tries.")?;
        writeln!(
            f,
            "The ranks share the device, so none of this is an NVLink or a network figure."
        )?;
        if !self.failures.is_empty() {
            writeln!(f, "\nIncomplete, because:\n")?;
        }
        self.failures
            .iter()
            .flat_map(|why| why.lines())
            .try_for_each(|line| writeln!(f, "    {line}"))
    }
}

/// A harness's or a driver's text stays text in a cell.
fn escaped(text: &str) -> String {
    let mut out = String::new();
    for c in text.chars() {
        out.extend("\\|<[*`".contains(c).then_some('\\'));
        out.push(if c.is_control() { ' ' } else { c });
    }
    out
}
