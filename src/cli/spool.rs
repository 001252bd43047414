//! `tarpit spool`

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use http::Method;
use serde_json::Value;

use super::{Exit, print, steering};
use crate::admin::{ApiClient, path_of};
use crate::report::table;
use crate::spool::api::{Parameters, Verb, perform_in};

/// A purge of millions takes a while.
const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// Without one, counts the messages of each spool
    #[command(subcommand)]
    command: Option<Command>,
    /// Open this store itself, in place of asking a running tarpit
    #[arg(long, global = true, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Print what the API gives
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    steering: steering::Args,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List messages, oldest first
    List {
        #[command(flatten)]
        some: Selection,
        /// The most for each spool [default: 100]
        #[arg(long, value_name = "N")]
        limit: Option<String>,
        /// Start after the message with this number, which its id begins with
        #[arg(long, value_name = "N")]
        after: Option<String>,
    },
    /// Show a message's request, or once it is delivered its reply, with credentials hidden
    Show {
        id: String,
        /// Show its body too, in which nothing is hidden
        #[arg(long)]
        body: bool,
    },
    /// Try messages afresh, and at once
    Retry {
        #[command(flatten)]
        chosen: Chosen,
        /// Send them to the proxy's present upstream or `reply_to`, although they were stored for another
        #[arg(long, conflicts_with = "dir")]
        redirect: bool,
    },
    /// Delete messages for good
    Purge(Chosen),
}

#[derive(clap::Args)]
struct Selection {
    /// Only this proxy's
    #[arg(long)]
    proxy: Option<String>,
    /// waiting, stranded, replying, delivered or dead
    #[arg(long)]
    state: Option<String>,
}

#[derive(clap::Args)]
struct Chosen {
    #[arg(required_unless_present = "state", conflicts_with_all = ["state", "proxy"])]
    id: Option<String>,
    #[command(flatten)]
    some: Selection,
}

pub async fn spool(args: Args) -> Exit {
    let flag = |is_on: bool| is_on.then(|| "true".to_owned());
    let (verb, id, some, more) = match args.command {
        None => (Verb::Count, None, None, vec![]),
        Some(Command::List { some, limit, after }) => {
            (Verb::Read, None, Some(some), vec![("limit", limit), ("after", after)])
        }
        Some(Command::Show { id, body }) => (Verb::Read, Some(id), None, vec![("body", flag(body))]),
        Some(Command::Retry { chosen, redirect }) => {
            (Verb::Retry, chosen.id, Some(chosen.some), vec![("redirect", flag(redirect))])
        }
        Some(Command::Purge(chosen)) => (Verb::Purge, chosen.id, Some(chosen.some), vec![]),
    };
    let given = some.into_iter().flat_map(|some| [("proxy", some.proxy), ("state", some.state)]).chain(more);
    let given: Parameters = given.filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
    let answer = match &args.dir {
        Some(dir) => perform_in(dir, verb, id.as_deref(), &given).await?,
        None => {
            from_api(ApiClient { timeout: TIMEOUT, ..args.steering.connect()? }, verb, id.as_deref(), &given).await?
        }
    };
    print(&match (verb, id) {
        _ if args.json => format!("{answer}\n"),
        (Verb::Count, _) => {
            let columns =
                ["proxy", "guard", "waiting", "stranded", "replying", "delivered", "dead", "bytes", "oldest_seconds"];
            rows(&answer["spools"], &columns, 2).unwrap_or("No proxy has a spool.\n".into())
        }
        (Verb::Read, None) => {
            let listed =
                rows(&answer["messages"], &["id", "proxy", "state", "accepted", "request", "failure", "tries"], 6);
            format!(
                "{}Listed: {} of {}.\n",
                listed.unwrap_or_default(),
                answer["messages"].as_array().map_or(0, Vec::len),
                answer["total"]
            )
        }
        (Verb::Read, Some(_)) => format!("{answer:#}\n"),
        (Verb::Retry, _) => format!("Retried: {}.\n", answer["retried"]),
        (Verb::Purge, _) => format!("Purged: {}.\n", answer["purged"]),
    })?;
    Ok(0)
}

async fn from_api(
    client: ApiClient,
    verb: Verb,
    id: Option<&str>,
    given: &Parameters,
) -> Result<Value, Box<dyn Error>> {
    let (method, tail) = match verb {
        Verb::Count | Verb::Read => (Method::GET, None),
        Verb::Retry => (Method::POST, Some("retry")),
        Verb::Purge => (Method::DELETE, None),
    };
    let segments: Vec<_> =
        [Some("spool"), (verb != Verb::Count).then_some("messages"), id, tail].into_iter().flatten().collect();
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    Ok(client.call(method, &format!("{}?{query}", path_of(&segments)), None).await?)
}

/// `None` for an empty list.
fn rows(list: &Value, columns: &[&str], text_columns: usize) -> Option<String> {
    let cell = |value: &Value| {
        value.as_str().map_or_else(|| if value.is_null() { "-".into() } else { value.to_string() }, str::to_owned)
    };
    let header = columns.iter().map(|name| name.replace('_', " ")).collect();
    let rows = list
        .as_array()
        .filter(|list| !list.is_empty())?
        .iter()
        .map(|item| columns.iter().map(|name| cell(&item[name])).collect());
    Some(table(&std::iter::once(header).chain(rows).collect::<Vec<_>>(), text_columns))
}
