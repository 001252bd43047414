//! Creates, locks and checks a store. Nothing is written to a store that fails its check.

use std::error::Error;
use std::fs;
use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use super::table::Table;

pub const FILE: &str = "spool.db";
/// SQLite's log of recent commits.
pub const LOG: &str = "spool.db-wal";
const VERSION: i32 = 1;
/// "TARP"
const APPLICATION: i32 = 0x5441_5250;
/// Reading all of a larger store would slow a restart. Damage in one is found as its messages are read.
const FULLY_CHECKED_UP_TO: u64 = 32 << 20;
/// How long to wait for the lock, which a process that is exiting may still hold.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

type OpenError = Box<dyn Error + Send + Sync>;

/// The store is locked until the returned file is closed.
pub fn open(folder: &Path, check_messages: bool) -> Result<(Connection, File), OpenError> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let (lock, path) = (lock(folder)?, folder.join(FILE));
    let log_size = folder.join(LOG).metadata().map_or(0, |log| log.len());
    match path.try_exists()? {
        true => {
            check(&path, log_size > 0, check_messages).map_err(|cause| format!("{cause}; it has been left as it is"))?
        }
        false if log_size > 0 => return Err(format!("it is damaged: it has {LOG}, but no {FILE}").into()),
        false => create(folder, &lock)?,
    }
    make_private(folder)?;
    let database = Connection::open(&path)?;
    database.execute_batch(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
         PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -8192;
         PRAGMA journal_size_limit = 16777216;",
    )?;
    // This read makes the log, so that the keeper knows both files from the start.
    Table(&database).last_number()?;
    // Otherwise a statement is compiled again whenever its parameters change.
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    database.set_prepared_statement_cache_capacity(32);
    Ok((database, lock))
}

fn lock(folder: &Path) -> Result<File, OpenError> {
    let (file, began) = (File::open(folder)?, Instant::now());
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if began.elapsed() < LOCK_TIMEOUT => std::thread::sleep(LOCK_TIMEOUT / 50),
            Err(TryLockError::WouldBlock) => {
                return Err("it is locked by another tarpit".into());
            }
            locked => return Ok(locked.map(|()| file)?),
        }
    }
}

/// Creates the file atomically, so that an empty file always means damage.
fn create(folder: &Path, opened: &File) -> Result<(), OpenError> {
    let draft = tempfile::Builder::new().prefix(FILE).tempfile_in(folder)?;
    Connection::open(draft.path())?.execute_batch(&format!(
        "PRAGMA journal_mode = OFF; BEGIN; PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {VERSION}; {} COMMIT;",
        include_str!("schema.sql")
    ))?;
    draft.persist(folder.join(FILE))?.sync_all()?;
    opened.sync_all()?;
    // The folder may be new too. Its parent need not be readable.
    let _ = File::open(folder.join("..")).and_then(|parent| parent.sync_all());
    Ok(())
}

fn check(path: &Path, has_log: bool, check_messages: bool) -> Result<(), OpenError> {
    let damaged = |cause: rusqlite::Error| format!("it is damaged, or cannot be read: {cause}");
    // SQLite would make a log if there is none, and fold one into the file on closing.
    let name = percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC);
    let uri = format!("file:{name}?immutable={}", u8::from(!has_log));
    if path.metadata()?.len() == 0 {
        return Err(format!("it is damaged: {FILE} is empty").into());
    }
    let database = Connection::open_with_flags(uri, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_URI)?;
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    database.execute_batch("PRAGMA locking_mode = EXCLUSIVE").map_err(damaged)?;
    let number = |name| database.pragma_query_value(None, name, |row| row.get::<_, i32>(0)).map_err(damaged);
    match (number("application_id")?, number("user_version")?) {
        (APPLICATION, VERSION) => {}
        (APPLICATION, newer) if newer > VERSION => {
            return Err(
                format!("a newer tarpit wrote it, in format {newer}, and this one reads {VERSION}: upgrade").into()
            );
        }
        _ => return Err(format!("{FILE} is damaged, or is not a tarpit spool").into()),
    }
    let table = Table(&database);
    table.groups().map_err(damaged)?;
    if path.metadata()?.len() > FULLY_CHECKED_UP_TO {
        return Ok(());
    }
    let verdict: String = database.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0)).map_err(damaged)?;
    match (verdict.as_str(), table.first_damaged().map_err(damaged)?) {
        ("ok", Some(id)) if check_messages => Err(format!("it is damaged: a message does not match its checksum, and `tarpit spool purge {id} --dir DIR` would remove it").into()),
        ("ok", _) => Ok(()),
        _ => Err(format!("it is damaged: {}", verdict.replace('\n', " ")).into()),
    }
}

/// A folder that holds anything else, or is someone else's, keeps its own permissions.
fn make_private(folder: &Path) -> Result<(), OpenError> {
    let names: Vec<_> = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<_, OpenError>>()?;
    let own: Vec<_> = names.iter().filter(|name| name.as_bytes().starts_with(FILE.as_bytes())).collect();
    own.iter().try_for_each(|name| fs::set_permissions(folder.join(name), Permissions::from_mode(0o600)))?;
    if own.len() == names.len() {
        let _ = fs::set_permissions(folder, Permissions::from_mode(0o700));
    }
    Ok(())
}
