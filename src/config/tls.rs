//! The `tls` and `upstream_tls` keys.

use std::hash::{DefaultHasher, Hash, Hasher};

use rustls::pki_types::ServerName;

use super::Files;
use crate::fault::Protocol;
use crate::net::tls::{self, Certificates, Identity, Trust, UpstreamTls};
use crate::syntax::{Fields, Mistake, Node};

#[derive(Clone)]
pub struct ListenerTls {
    /// Empty for `auto`.
    pub identities: Vec<Identity>,
    /// What an automatic certificate is valid for.
    pub names: Vec<String>,
    pub client_ca: Option<Certificates>,
    pub protocols: Vec<String>,
}

impl ListenerTls {
    pub(super) fn read(
        node: &Node,
        protocol: Protocol,
        known_as: &[String],
        files: &mut Files,
    ) -> Result<Option<Self>, Mistake> {
        if !node.is_map()
            && (node.flag().is_ok_and(|is_on| !is_on) || !node.choice(&[("auto", true), ("off", false)])?)
        {
            return Ok(None);
        }
        let fields = node.fields_or_short("", &["cert", "key", "sni", "auto", "client_ca", "alpn"])?;
        let auto = fields.get("auto").filter(|auto| !auto.flag().is_ok_and(|is_on| !is_on));
        let mut names: Vec<String> = ["localhost", "127.0.0.1", "::1"].map(String::from).into();
        let mut identities = Vec::new();
        if node.is_map() && auto.is_none() {
            identities.push(identity(&fields, files)?);
            for pair in fields.with("sni", Node::list)?.unwrap_or_default() {
                identities.push(identity(&pair.fields(&["cert", "key"])?, files)?);
            }
        } else {
            fields.forbid(&["cert", "key", "sni"], "cannot go with `auto`, which makes its own certificate")?;
            names.extend(known_as.iter().filter(|name| certificate_name(name).is_ok()).cloned());
            let more = auto.filter(|auto| auto.flag().is_err());
            names.extend(
                more.map(|more| more.one_or_more(|name| name.read(certificate_name))).transpose()?.unwrap_or_default(),
            );
            names.sort();
            names.dedup();
        }
        let usual: &[&str] = if protocol == Protocol::Http { &["h2", "http/1.1", "http/1.0"] } else { &[] };
        Ok(Some(ListenerTls {
            identities,
            names,
            client_ca: fields.with("client_ca", |ca| certificates(ca, files))?,
            protocols: protocols(&fields)?.unwrap_or_else(|| usual.iter().map(|name| name.to_string()).collect()),
        }))
    }
}

/// Also returns a hash of the settings and their files.
pub fn read_client_tls(
    node: Option<&Node>,
    url: &Node,
    host: &str,
    files: &mut Files,
) -> Result<(UpstreamTls, u64), Mistake> {
    let keys = ["ca", "cert", "key", "server_name", "alpn", "verify"];
    let fields = node.map_or_else(|| Ok(Fields::short("", url)), |node| node.fields(&keys))?;
    let verifies = fields.with("verify", Node::flag)?.unwrap_or(true);
    let trust = match fields.with("ca", |ca| certificates(ca, files))? {
        Some(_) if !verifies => return Err(fields.mistake("ca", "`ca` has no use with `verify: false`: remove one")),
        Some(ca) => Trust::Only(ca),
        None if verifies => Trust::System,
        None => Trust::Anyone,
    };
    let identity = fields.get("cert").or(fields.get("key")).map(|_| identity(&fields, files)).transpose()?;
    let name = fields.with("server_name", Node::text)?.map_or(host, str::trim);
    let protocols = protocols(&fields)?.unwrap_or_default();

    let mut hasher = DefaultHasher::new();
    (verifies, name, &protocols).hash(&mut hasher);
    for key in ["ca", "cert", "key"] {
        fields.with(key, |file| files.named_by(file))?.hash(&mut hasher);
    }
    let tls =
        UpstreamTls::new(name, trust, identity, &protocols).map_err(|error| fields.mistake("server_name", error))?;
    Ok((tls, hasher.finish()))
}

fn identity(fields: &Fields, files: &mut Files) -> Result<Identity, Mistake> {
    let chain = certificates(fields.require("cert", "cert.pem")?, files)?;
    let key = fields.require("key", "key.pem")?;
    tls::identity(chain, &text(key, files)?).map_err(|error| key.mistake(error))
}

fn certificates(file: &Node, files: &mut Files) -> Result<Certificates, Mistake> {
    tls::certificates(&text(file, files)?).map_err(|error| file.mistake(error))
}

fn text(file: &Node, files: &mut Files) -> Result<String, Mistake> {
    if file.text()?.contains("-----BEGIN") {
        // Neither the line nor the value is shown, since it may be a private key.
        return Err(Mistake::new(format!(
            "{}: `cert`, `key` and `ca` take the name of a file, not PEM text",
            file.origin()
        )));
    }
    Ok(encoding_rs::UTF_8.decode(&files.named_by(file)?).0.into_owned())
}

fn protocols(fields: &Fields) -> Result<Option<Vec<String>>, Mistake> {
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
