//! The lists with which users choose interfaces and NICs, such as `eth*,^eth3`.

/// Parses each item, and returns those that are wanted and those that `^` excludes.
pub fn split<P>(
    list: &str,
    parse: impl Fn(&str) -> Result<P, String>,
) -> Result<(Vec<P>, Vec<P>), String> {
    let (mut wanted, mut excluded) = (Vec::new(), Vec::new());
    for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        match item.strip_prefix('^') {
            Some(item) => excluded.push(parse(item)?),
            None => wanted.push(parse(item)?),
        }
    }
    Ok((wanted, excluded))
}

/// Whether `pattern` is `name`, or a start of it and a `*`.
pub fn names(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(name == pattern, |prefix| name.starts_with(prefix))
}
