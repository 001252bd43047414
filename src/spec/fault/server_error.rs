//! The errors that `respond` can give in a database's or a name server's place.

use crate::metrics::Code;
use crate::spec::protocol::Protocol;
use crate::spec::yaml::unknown;

/// The names are from the appendix "Error Codes" of PostgreSQL's manual.
const POSTGRES: [(&str, &str); 24] = [
    ("08003", "connection_does_not_exist"),
    ("08006", "connection_failure"),
    ("23502", "not_null_violation"),
    ("23503", "foreign_key_violation"),
    ("23505", "unique_violation"),
    ("23514", "check_violation"),
    ("25006", "read_only_sql_transaction"),
    ("25P02", "in_failed_sql_transaction"),
    ("25P03", "idle_in_transaction_session_timeout"),
    ("40001", "serialization_failure"),
    ("40003", "statement_completion_unknown"),
    ("40P01", "deadlock_detected"),
    ("42501", "insufficient_privilege"),
    ("42P01", "undefined_table"),
    ("53100", "disk_full"),
    ("53200", "out_of_memory"),
    ("53300", "too_many_connections"),
    ("55P03", "lock_not_available"),
    ("57014", "query_canceled"),
    ("57P01", "admin_shutdown"),
    ("57P02", "crash_shutdown"),
    ("57P03", "cannot_connect_now"),
    ("58030", "io_error"),
    ("XX000", "internal_error"),
];

/// Each with its SQLSTATE. Any other number has `HY000`.
const MYSQL: [(u16, &str, &str); 11] = [
    (1040, "08004", "ER_CON_COUNT_ERROR"),
    (1053, "08S01", "ER_SERVER_SHUTDOWN"),
    (1062, "23000", "ER_DUP_ENTRY"),
    (1114, "HY000", "ER_RECORD_FILE_FULL"),
    (1146, "42S02", "ER_NO_SUCH_TABLE"),
    (1205, "HY000", "ER_LOCK_WAIT_TIMEOUT"),
    (1213, "40001", "ER_LOCK_DEADLOCK"),
    (1290, "HY000", "ER_OPTION_PREVENTS_STATEMENT"),
    (1317, "70100", "ER_QUERY_INTERRUPTED"),
    (1452, "23000", "ER_NO_REFERENCED_ROW_2"),
    (1792, "25006", "ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION"),
];

/// The first words of Redis's errors. Only these become label values.
pub const REDIS_ERRORS: [&str; 20] = [
    "ERR",
    "ASK",
    "BUSY",
    "BUSYKEY",
    "CLUSTERDOWN",
    "CROSSSLOT",
    "EXECABORT",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "MOVED",
    "NOAUTH",
    "NOPERM",
    "NOREPLICAS",
    "NOSCRIPT",
    "OOM",
    "READONLY",
    "TRYAGAIN",
    "WRONGPASS",
    "WRONGTYPE",
];

/// By response code (RFC 1035). `NOERROR` is an answer without records.
pub const DNS_ERRORS: [&str; 6] = ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"];

pub struct ServerError {
    pub code: Code,
    /// For MySQL.
    pub state: &'static str,
    /// The error's name, or on Redis the words after its code.
    pub text: String,
}

impl ServerError {
    pub fn read(written: &str, protocol: Protocol) -> Result<ServerError, String> {
        let written = written.trim();
        let error = |code, text: &str| Ok(ServerError { code, state: "HY000", text: text.into() });
        let is = |name: &str| name.eq_ignore_ascii_case(written);
        match protocol {
            Protocol::Postgres => {
                let known = POSTGRES.iter().find(|(state, name)| is(state) || is(name));
                let state = known.map_or(written.to_ascii_uppercase(), |(state, _)| state.to_string());
                let is_state = state.bytes().any(|byte| byte.is_ascii_digit()) && !state.starts_with("00");
                match Code::sql_state(state.as_bytes()).filter(|_| is_state) {
                    Some(code) => error(code, known.map_or("", |(_, name)| name)),
                    None => Err(unknown("SQLSTATE", written, POSTGRES.iter().map(|(_, name)| *name))),
                }
            }
            Protocol::Mysql => {
                match (MYSQL.iter().find(|(number, _, name)| is(name) || is(&number.to_string())), written.parse()) {
                    (Some(&(number, state, name)), _) => {
                        Ok(ServerError { code: Code::Mysql(number), state, text: name.into() })
                    }
                    (None, Ok(number @ 1_000..20_000)) => error(Code::Mysql(number), ""),
                    _ => Err(unknown("MySQL error", written, MYSQL.iter().map(|(.., name)| *name))),
                }
            }
            Protocol::Redis => {
                let (word, rest) = written.split_once(' ').unwrap_or((written, ""));
                let known = REDIS_ERRORS.iter().find(|known| known.eq_ignore_ascii_case(word));
                error(Code::Named(known.ok_or_else(|| unknown("Redis error", word, REDIS_ERRORS.into_iter()))?), rest)
            }
            _ => {
                let known = DNS_ERRORS.iter().find(|known| is(known));
                error(Code::Named(known.ok_or_else(|| unknown("DNS error", written, DNS_ERRORS.into_iter()))?), "")
            }
        }
    }
}

#[test]
fn each_protocol_takes_its_own_errors_and_no_others() {
    use Protocol::{Dns, Mysql, Postgres, Redis};
    for (written, protocol, code) in [
        ("40001", Postgres, "40001"),
        (" Deadlock_Detected", Postgres, "40P01"),
        ("p0001", Postgres, "P0001"),
        ("er_lock_deadlock", Mysql, "1213"),
        ("3024", Mysql, "3024"),
        ("MOVED 1 localhost:7000", Redis, "MOVED"),
        ("nxdomain", Dns, "NXDOMAIN"),
    ] {
        let read = |other| ServerError::read(written, other).ok().map(|error| (other, error.code.to_string()));
        assert_eq!(
            [Postgres, Mysql, Redis, Dns].into_iter().filter_map(read).collect::<Vec<_>>(),
            [(protocol, code.into())]
        );
    }
}
