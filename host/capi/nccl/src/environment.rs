//! NCCL's environment variables. Where warpwire's own variable is set too, that counts.

use std::fs::File;
use std::io::Write;
use std::sync::OnceLock;

use warpwire::{Builder, Result, Route, SettingSource, Settings};
use warpwire_bootstrap::{OrCannot, error, hostname};
use warpwire_capi_common::logging;

use crate::types::VERSION;

/// Each variable that has an effect, and its value when it is not set.
pub(crate) const VARIABLES: [(&str, &str); 17] = [
    ("NCCL_COMM_BLOCKING", "1"),
    ("NCCL_COMM_ID", ""),
    ("NCCL_CTA_POLICY", "0"),
    ("NCCL_DEBUG", "WARN"),
    ("NCCL_DEBUG_FILE", ""),
    ("NCCL_IB_DISABLE", "0"),
    ("NCCL_IB_GID_INDEX", "-1"),
    ("NCCL_IB_HCA", ""),
    ("NCCL_IB_RETRY_CNT", "6"),
    ("NCCL_IB_SL", "0"),
    ("NCCL_IB_TC", "0"),
    ("NCCL_IB_TIMEOUT", "17"),
    ("NCCL_MAX_CTAS", "-1"),
    ("NCCL_MAX_NCHANNELS", "-1"),
    ("NCCL_NET", ""),
    ("NCCL_P2P_DISABLE", "0"),
    ("NCCL_SOCKET_IFNAME", ""),
];

pub(crate) fn text(name: &str) -> Option<String> {
    debug_assert!(VARIABLES.iter().any(|(known, _)| *known == name), "{name} is not listed");
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Whether the CTA policy has `NCCL_CTA_POLICY_ZERO`. The variable, a number or names between bars, overrides the
/// `configured` one.
pub(crate) fn wants_no_ctas(configured: Option<std::ffi::c_int>) -> Result<bool> {
    const ZERO: i64 = 2;
    let Some(text) = text("NCCL_CTA_POLICY") else {
        return Ok(configured.is_some_and(|policy| policy > 0 && i64::from(policy) & ZERO != 0));
    };
    text.split('|').try_fold(false, |wanted, part| {
        Ok(wanted
            | match part.trim().to_ascii_uppercase().as_str() {
                "ZERO" => true,
                "DEFAULT" | "EFFICIENCY" => false,
                _ => integer("NCCL_CTA_POLICY", part.trim())? & ZERO != 0,
            })
    })
}

/// Parses an integer, which as in NCCL can be hexadecimal.
pub(crate) fn integer(name: &str, text: &str) -> Result<i64> {
    let parsed = text
        .strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| i64::from_str_radix(digits, 16));
    parsed.map_err(|_| error!(Invalid, "{name} is `{}`, which is no integer", text.escape_debug()))
}

/// A negative number stands for the default.
pub(crate) fn number(name: &str) -> Result<Option<usize>> {
    let given = text(name).map(|text| integer(name, &text)).transpose()?;
    Ok(given.and_then(|number| number.try_into().ok()))
}

/// Returns the route of one of NCCL's networks, which `source` names.
pub(crate) fn route(source: &str, name: &str) -> Result<Route> {
    match name.to_lowercase().as_str() {
        "socket" => Ok(Route::Tcp),
        "ib" => Ok(Route::Verbs),
        _ => Err(error!(
            Unavailable,
            "{source} is `{}`, and warpwire loads none of NCCL's plugins; it has Socket and IB",
            name.escape_debug()
        )),
    }
}

/// Translates one of NCCL's lists of names. A leading `^` makes all of it an exclusion, and the names are prefixes
/// unless a `=` comes next. A name can have a port after a colon.
fn filter(list: &str) -> String {
    let (not, list) = list.strip_prefix('^').map_or(("", list), |rest| ("^", rest));
    let (rest_of_name, list) = list.strip_prefix('=').map_or(("*", list), |rest| ("", rest));
    let items = list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(|item| {
        let mut fields = item.split(':');
        let (name, port) =
            (fields.next().unwrap_or_default(), fields.next().filter(|port| !port.is_empty()));
        format!(
            "{not}{name}{rest_of_name}{}",
            port.map(|port| format!(":{port}")).unwrap_or_default()
        )
    });
    Vec::from_iter(items).join(",")
}

/// Returns a builder for a communicator of `ranks`. Its config has given `net` and `traffic_class`, which the
/// variables override.
pub(crate) fn builder(
    ranks: usize,
    net: Option<Route>,
    traffic_class: Option<usize>,
) -> Result<Builder> {
    let is_on = |name| number(name).map(|value| value.is_some_and(|value| value != 0));
    let shown = |value: Option<usize>| value.map(|value| value.to_string());
    let named = text("NCCL_NET").map(|name| route("NCCL_NET", &name)).transpose()?.or(net);
    let net = named.or(is_on("NCCL_IB_DISABLE")?.then_some(Route::Tcp));
    // To NCCL, both 0 and 32 mean for ever.
    let rdma_timeout =
        number("NCCL_IB_TIMEOUT")?.map(|power| if power == 0 { 31 } else { power.min(31) });
    let translated = [
        ("WARPWIRE_NET", net.map(|route| route.to_string())),
        ("WARPWIRE_INTERFACES", text("NCCL_SOCKET_IFNAME").map(|list| filter(&list))),
        ("WARPWIRE_NICS", text("NCCL_IB_HCA").map(|list| filter(&list))),
        ("WARPWIRE_GID_INDEX", shown(number("NCCL_IB_GID_INDEX")?)),
        ("WARPWIRE_TRAFFIC_CLASS", shown(number("NCCL_IB_TC")?.or(traffic_class))),
        ("WARPWIRE_SERVICE_LEVEL", shown(number("NCCL_IB_SL")?)),
        ("WARPWIRE_RDMA_TIMEOUT", shown(rdma_timeout)),
        ("WARPWIRE_RDMA_RETRIES", shown(number("NCCL_IB_RETRY_CNT")?)),
        ("WARPWIRE_HOSTS", shown(is_on("NCCL_P2P_DISABLE")?.then_some(ranks))),
    ];
    let (own, mut builder) = (Settings::from_env(), Builder::default());
    for (name, value) in translated {
        if let (Some(value), SettingSource::Default) = (value, own.get(name)?.source) {
            builder = builder.set(name, value);
        }
    }
    Ok(builder)
}

/// Starts the log, and says on stderr which library this is. It does both once.
pub(crate) fn start() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        let (host, process) = (hostname(), std::process::id().to_string());
        let line = format!(
            "warpwire {} stands in for NCCL {}.{}.{} in process {process} on {host}\n",
            env!("CARGO_PKG_VERSION"),
            VERSION / 10000,
            VERSION / 100 % 100,
            VERSION % 100
        );
        let _ = std::io::stderr().write_all(line.as_bytes());
        let level = text("NCCL_DEBUG").and_then(|level| match level.to_uppercase().as_str() {
            "INFO" => Some("info"),
            "TRACE" => Some("debug"),
            _ => None,
        });
        let file = text("NCCL_DEBUG_FILE").map(|pattern| {
            let path = pattern.replace("%h", &host).replace("%p", &process);
            let file = File::options().create(true).append(true).open(&path);
            file.cannot(format_args!("open {path}, which NCCL_DEBUG_FILE names"))
        });
        logging::start(level, file.transpose()?)
    };
    STARTED.get_or_init(start).clone()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_keep_their_meaning() {
        assert_eq!(filter("eth,ib"), "eth*,ib*");
        assert_eq!(filter("^docker, lo"), "^docker*,^lo*");
        assert_eq!(filter("^=mlx5_1,mlx5_4"), "^mlx5_1,^mlx5_4");
        assert_eq!(filter("=mlx5_0:1,mlx5_1:2:0:1,mlx5_2::3"), "mlx5_0:1,mlx5_1:2,mlx5_2");
        assert_eq!(filter("mlx5:1"), "mlx5*:1");
    }
}
