//! Slurm's compressed host lists, such as `rack[1-2]-gpu[07,09-12],login`.

/// The first host of `list`, unless that part of it is malformed.
pub(super) fn first(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (literal, after) = rest.split_at(rest.find(['[', ']', ',', ' ']).unwrap_or(rest.len()));
        host += literal;
        let Some(bracketed) = after.strip_prefix('[') else {
            return (!host.is_empty() && !after.starts_with(']')).then_some(host);
        };
        let (ranges, after) = bracketed.split_once(']')?;
        // Kept as text, since leading zeros are part of the name.
        let number = ranges.split([',', '-']).next()?;
        if number.is_empty() || !number.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        host += number;
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::first;

    #[test]
    fn the_first_host_is_expanded() {
        for (list, host) in [
            ("node", "node"),
            ("a-1.example,b-2", "a-1.example"),
            ("gpu[007-012]", "gpu007"),
            ("gpu[9,11-12],cpu[1-2]", "gpu9"),
            ("login,gpu[1-2]", "login"),
            ("rack[1-2]-gpu[07,09]-ib,x", "rack1-gpu07-ib"),
        ] {
            assert_eq!(first(list).as_deref(), Some(host));
        }
    }

    #[test]
    fn malformed_lists_have_none() {
        for list in ["", ",a", "gpu[1-2", "gpu[]", "gpu[-2]", "gpu[a-b]", "gpu1]", "gpu[[1]]"] {
            assert_eq!(first(list), None, "{list}");
        }
    }
}
