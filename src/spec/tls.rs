//! The `tls` and `upstream_tls` keys.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use rustls::pki_types::ServerName;

use super::files::Files;
use super::protocol::Protocol;
use super::yaml::{ConfigError, Fields, Node};
use crate::net::tls;
use crate::net::tls::{Certificates, Identity, Trust, UpstreamTls};

#[derive(Clone)]
pub struct ListenerTls {
    /// Empty for `auto`.
    pub identities: Vec<Identity>,
    /// The names that an automatic certificate covers.
    pub names: BTreeSet<String>,
    pub client_ca: Option<Certificates>,
    pub protocols: Vec<String>,
}

impl ListenerTls {
    pub fn automatic(protocol: Protocol, known_as: &[&str]) -> ListenerTls {
        let names =
            ["localhost", "127.0.0.1", "::1"].iter().chain(known_as).filter_map(|name| certificate_name(name).ok());
        let usual: &[&str] = if protocol == Protocol::Http { &["h2", "http/1.1", "http/1.0"] } else { &[] };
        let protocols = usual.iter().map(|name| name.to_string()).collect();
        ListenerTls { identities: Vec::new(), names: names.collect(), client_ca: None, protocols }
    }

    /// `tls` has the defaults.
    pub(super) fn read(node: &Node, mut tls: ListenerTls, files: &mut Files) -> Result<Option<Self>, ConfigError> {
        if !node.is_map()
            && (node.flag().is_ok_and(|is_on| !is_on) || !node.choice(&[("auto", true), ("off", false)])?)
        {
            return Ok(None);
        }
        let fields = node.fields_or_short("", &["cert", "key", "sni", "auto", "client_ca", "alpn"])?;
        let auto = fields.get("auto").filter(|auto| !auto.flag().is_ok_and(|is_on| !is_on));
        if node.is_map() && auto.is_none() {
            tls.identities.push(identity(&fields, files)?);
            for pair in fields.with("sni", Node::list)?.unwrap_or_default() {
                tls.identities.push(identity(&pair.fields(&["cert", "key"])?, files)?);
            }
        } else {
            fields.forbid(&["cert", "key", "sni"], "cannot go with `auto`, which makes its own certificate")?;
        }
        if let Some(more) = auto.filter(|auto| auto.flag().is_err()) {
            tls.names.extend(more.one_or_more(|name| name.read(certificate_name))?);
        }
        tls.client_ca = fields.with("client_ca", |ca| certificates(ca, files))?;
        Ok(Some(ListenerTls { protocols: protocols(&fields)?.unwrap_or(tls.protocols), ..tls }))
    }
}

/// Also returns a hash of the settings and their files. Without a `host`, each connection gives its own.
pub fn read_client_tls(
    node: Option<&Node>,
    url: &Node,
    host: Option<&str>,
    usual_trust: Trust,
    files: &mut Files,
) -> Result<(UpstreamTls, u64), ConfigError> {
    let keys = ["ca", "cert", "key", "server_name", "alpn", "verify"];
    let fields = node.map_or_else(|| Ok(Fields::short("", url)), |node| node.fields(&keys))?;
    let verifies = fields.with("verify", Node::flag)?.unwrap_or(true);
    let trust = match fields.with("ca", |ca| certificates(ca, files))? {
        Some(_) if !verifies => return Err(fields.error("ca", "`ca` has no use with `verify: false`: remove one")),
        Some(ca) => Trust::Only(ca),
        None if verifies => usual_trust,
        None => Trust::Anyone,
    };
    let identity = fields.get("cert").or(fields.get("key")).map(|_| identity(&fields, files)).transpose()?;
    let name = fields.with("server_name", Node::text)?.map(str::trim).or(host);
    let protocols = protocols(&fields)?.unwrap_or_default();

    let mut hasher = DefaultHasher::new();
    (verifies, name, &protocols).hash(&mut hasher);
    for key in ["ca", "cert", "key"] {
        fields.with(key, |file| files.named_by(file))?.hash(&mut hasher);
    }
    let tls =
        UpstreamTls::new(name, trust, identity, &protocols).map_err(|error| fields.error("server_name", error))?;
    Ok((tls, hasher.finish()))
}

fn identity(fields: &Fields, files: &mut Files) -> Result<Identity, ConfigError> {
    let chain = certificates(fields.require("cert", "cert.pem")?, files)?;
    let key = fields.require("key", "key.pem")?;
    tls::identity(chain, &text(key, files)?).map_err(|error| key.error(error))
}

fn certificates(file: &Node, files: &mut Files) -> Result<Certificates, ConfigError> {
    tls::certificates(&text(file, files)?).map_err(|error| file.error(error))
}

fn text(file: &Node, files: &mut Files) -> Result<String, ConfigError> {
    if file.text()?.contains("-----BEGIN") {
        // Neither the line nor the value is shown, since it may be a private key.
        return Err(ConfigError::new(format!(
            "{}: `cert`, `key` and `ca` take the name of a file, not PEM text",
            file.origin()
        )));
    }
    Ok(encoding_rs::UTF_8.decode(&files.named_by(file)?).0.into_owned())
}

fn protocols(fields: &Fields) -> Result<Option<Vec<String>>, ConfigError> {
    let protocol = |text: &str| match text.trim() {
        name if (1..=255).contains(&name.len()) => Ok(name.to_owned()),
        _ => Err("a protocol name has 1 to 255 bytes".to_owned()),
    };
    fields.with("alpn", |alpn| alpn.one_or_more(|name| name.read(protocol)))
}

fn certificate_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    let is_valid = ServerName::try_from(name.trim_start_matches("*.")).is_ok();
    if is_valid { Ok(name) } else { Err(format!("`{text}` is not a host name or address")) }
}
