//! What a survey prints.

use std::fmt;

use super::links::{Link, median, routes};
use super::{Finding, Seat, Status, Survey};

/// A larger job's table of links would not fit a terminal.
const WIDEST: usize = 16;

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(setup) = &self.setup {
            writeln!(f, "{setup}")?;
            self.draw_hosts(f)?;
            self.draw_links(f)?;
        }
        for Finding { status, detail, remedy } in &self.findings {
            let status = match status {
                Status::Works => "works",
                Status::Absent => "absent",
                Status::Slow => "SLOW",
                Status::Broken => "BROKEN",
            };
            writeln!(f, "{status}: {}\n  remedy: {remedy}", detail.replace('\n', "\n  "))?;
        }
        if self.findings.is_empty() {
            writeln!(f, "Every link that was measured brought the right bytes, and none is slow.")?;
        }
        Ok(())
    }
}

impl Survey {
    fn draw_hosts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for host in 0..self.hosts() {
            let seats =
                Vec::from_iter(self.ranks.iter().enumerate().filter(|(_, seat)| seat.host == host));
            writeln!(f, "host {host}: {}", seats[0].1.host_name)?;
            for (index, (rank, Seat { device, ports, .. })) in seats.iter().enumerate() {
                let branch = if index + 1 == seats.len() { '└' } else { '├' };
                let ports = if ports.is_empty() {
                    String::new()
                } else {
                    format!(" ── {}", ports.join(", "))
                };
                writeln!(f, "{branch}─ rank {rank}: {device}{ports}")?;
            }
        }
        writeln!(f)
    }

    fn draw_links(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = 0..self.ranks.len();
        if (2..=WIDEST).contains(&ranks.len()) {
            writeln!(
                f,
                "GB/s of a get by the rank of each row from that of each column (d: direct, n: network, !: slow)"
            )?;
            writeln!(
                f,
                "    {}",
                String::from_iter(ranks.clone().map(|rank| format!("{rank:>8} ")))
            )?;
            for to in ranks.clone() {
                let cell = |from| {
                    self.links
                        .iter()
                        .find(|link| (link.from, link.to) == (from, to))
                        .map_or("-  ".to_owned(), cell)
                };
                writeln!(
                    f,
                    "{to:>4}{}",
                    String::from_iter(ranks.clone().map(|from| format!("{:>9}", cell(from))))
                )?;
            }
            writeln!(f)?;
        }
        for route in routes(&self.links) {
            let count = self.links.iter().filter(|link| link.route == route).count();
            let speed = median(&self.links, route, |link| link.gb_per_s);
            let latency = median(&self.links, route, |link| link.latency_us);
            writeln!(
                f,
                "{route}: {count} links, with medians of {speed:.1} GB/s, and {latency:.0} µs for 8 bytes from the host"
            )?;
        }
        writeln!(f)
    }
}

fn cell(link: &Link) -> String {
    let route = if link.route == "direct" { 'd' } else { 'n' };
    match link.status {
        Status::Broken => "BROKEN ".to_owned(),
        Status::Slow => format!("{:.1}{route}!", link.gb_per_s),
        _ => format!("{:.1}{route} ", link.gb_per_s),
    }
}
