//! Finds the process that launched this one.

/// Returns the launcher's pid: the nearest ancestor without `rank_variable`, which skips wrapper scripts. All of a
/// launcher's ranks on one host find the same.
pub(super) fn starter(rank_variable: &str) -> Option<u32> {
    let mut pid = std::os::unix::process::parent_id();
    while was_given(pid, rank_variable) {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        pid = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
    }
    Some(pid)
}

/// Whether the launcher that set the variable `inner` was itself started with the variable `outer`.
pub(super) fn runs_within(inner: &str, outer: &str) -> bool {
    starter(inner).is_some_and(|pid| was_given(pid, outer))
}

fn was_given(pid: u32, name: &str) -> bool {
    let variables = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let prefix = format!("{name}=");
    variables.split(|&byte| byte == 0).any(|entry| entry.starts_with(prefix.as_bytes()))
}
