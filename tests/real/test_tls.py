"""TLS on either side, with keys from openssl, and curl and nginx as the peers."""

import shutil
import socket
import ssl

import pytest

from certificates import EC, Authority, self_signed
from servers import HELLO, LARGE
from support import TARPIT, Proxy, accepts, curl, free_ports, replace, rule_file, run, wait_for

UNTRUSTED = 60


def get_as(name, tarpit, ca, *options):
    """Asks for a name by SNI, without needing it to resolve."""
    resolve = f"{name}:{tarpit.port}:127.0.0.1"
    return curl(f"https://{name}:{tarpit.port}/", "--resolve", resolve, "--cacert", ca, *options)


def assert_upstream_rejected(tarpit, cause):
    transfer = curl(tarpit.url())
    assert (transfer.status, transfer.headers.get("x-tarpit-error")) == (502, "upstream_tls")
    tarpit.expect("connection_errors_total", 1, cause="upstream_tls")
    tarpit.wait_log(cause)


def test_a_version_1_certificate_passes_unverified_and_is_named_otherwise(proxy, spawn, tmp_path):
    key, cert, (port,) = tmp_path / "v1.key", tmp_path / "v1.pem", free_ports(1)
    request = run("openssl", "req", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-subj", "/CN=localhost").stdout
    run("openssl", "x509", "-req", "-key", key, "-out", cert, input=request, check=True)
    assert "Version: 1" in run("openssl", "x509", "-in", cert, "-text").stdout
    spawn("openssl", "s_server", "-www", "-accept", f"127.0.0.1:{port}", "-cert", cert, "-key", key)
    wait_for(lambda: accepts(port), "openssl")
    assert curl(proxy(f"https://127.0.0.1:{port}", upstream_tls={"verify": False}).url()).status == 200
    assert_upstream_rejected(proxy(f"https://127.0.0.1:{port}"), "X.509 version 1")


def test_a_caller_that_agrees_on_http2_cannot_speak_http1(proxy, nginx):
    tarpit, context = proxy(nginx.http, tls="auto"), ssl._create_unverified_context()
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection(("127.0.0.1", tarpit.port), 10)) as caller:
        caller.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b"HTTP/1" not in caller.makefile("rb").read()
    tarpit.expect("connection_errors_total", 1, cause="malformed_request")


@pytest.fixture(scope="module")
def other_ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("other-ca"), "other-ca")


@pytest.mark.parametrize(
    ("keygen", "label"),
    [
        (("genrsa", "-traditional", "2048"), "RSA PRIVATE KEY"),
        (("genrsa", "2048"), "PRIVATE KEY"),
        (EC, "EC PRIVATE KEY"),
        (("ecparam", "-name", "secp384r1", "-genkey"), "EC PARAMETERS"),
        (("genpkey", "-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-256"), "PRIVATE KEY"),
        (("genpkey", "-algorithm", "ED25519"), "PRIVATE KEY"),
    ],
    ids=["rsa-pkcs1", "rsa-pkcs8", "ec-sec1", "ec-sec1-with-parameters", "ec-pkcs8", "ed25519"],
)
def test_key_encodings(proxy, nginx, ca, keygen, label):
    given = ca.issue("encoded", keygen=keygen)
    assert given.key.read_text().startswith(f"-----BEGIN {label}-----")
    tarpit = proxy(nginx.http, tls=given.yaml)
    assert get_as("localhost", tarpit, ca.cert).body == HELLO
    assert get_as("localhost", tarpit, ca.cert, "--tls-max", "1.2").body == HELLO


@pytest.mark.parametrize("command", [["check"], ["run", "--admin", "0"]], ids=["check", "run"])
@pytest.mark.parametrize("side", ["tls", "upstream_tls"])
def test_a_mismatched_key_is_refused_at_load(tmp_path, nginx, ca, identity, command, side):
    file = tmp_path / "rules.yaml"
    keys = {"upstream_tls": {"ca": ca.cert}} | {side: {"cert": identity.cert, "key": ca.issue("unrelated").key}}
    file.write_text(rule_file(nginx.https, **keys))
    done = run(TARPIT, *command, file)
    assert done.returncode == 2
    assert "rules.yaml" in done.stderr
    assert "unrelated.key" in done.stderr


def test_auto_is_valid_for_the_documented_names(proxy, nginx):
    tarpit = proxy(nginx.http, tls={"auto": ["extra.test"]})
    local_ca = tarpit.ports["ca"]
    tarpit.wait_log(local_ca)
    assert curl(tarpit.url("/", "https"), "--cacert", local_ca).body == HELLO
    for name in ("localhost", "test", "extra.test"):
        assert get_as(name, tarpit, local_ca).body == HELLO
    assert get_as("other.test", tarpit, local_ca).exit == UNTRUSTED
    assert curl(tarpit.url("/", "https")).exit == UNTRUSTED
    tarpit.wait_until(lambda: tarpit.metric("connection_errors_total", cause="caller_tls"), "a counted failure")


def test_auto_keeps_its_ca_across_restarts(tmp_path, nginx):
    with Proxy(tmp_path, nginx.http, tls="auto") as first:
        assert first.ports["ca"].startswith(str(tmp_path / "state"))
        trusted = shutil.copy(first.ports["ca"], tmp_path / "trusted.crt")
    with Proxy(tmp_path, nginx.http, tls="auto") as second:
        assert get_as("localhost", second, trusted).body == HELLO


def test_sni_chooses_the_certificate(proxy, nginx, ca, identity):
    further = [ca.issue("one", "DNS:one.test").yaml, ca.issue("wild", "DNS:*.wild.test").yaml]
    tarpit = proxy(nginx.http, tls=identity.yaml | {"sni": further})
    for name in ("localhost", "one.test", "any.wild.test"):
        assert get_as(name, tarpit, ca.cert).body == HELLO
    assert get_as("two.test", tarpit, ca.cert).exit == UNTRUSTED


def test_callers_must_present_a_certificate(proxy, nginx, ca, other_ca, identity):
    tarpit = proxy(nginx.http, tls=identity.yaml | {"client_ca": ca.cert})
    assert get_as("localhost", tarpit, ca.cert, *ca.issue("caller").curl).body == HELLO
    for options in ([], other_ca.issue("stranger").curl):
        transfer = get_as("localhost", tarpit, ca.cert, *options)
        assert (transfer.exit != 0, transfer.status) == (True, 0)
    tarpit.expect("connection_errors_total", 2, cause="caller_tls")
    tarpit.wait_log("(?i)handshake.*certificate")
    tarpit.expect("requests_total", 1)


def test_a_certificate_is_presented_to_the_upstream(proxy, nginx, ca):
    assert curl(proxy(nginx.https_mutual, upstream_tls={"ca": ca.cert}).url()).status == 400
    transfer = curl(proxy(nginx.https_mutual, upstream_tls={"ca": ca.cert} | ca.issue("proxy").yaml).url())
    assert (transfer.body, transfer.headers["x-seen-client"]) == (HELLO, "CN=proxy")


def test_the_upstream_is_verified_by_default(proxy, nginx):
    assert_upstream_rejected(proxy(nginx.https), "(?i)unknown ?issuer")


def test_the_system_roots_are_trusted_by_default(proxy, nginx, ca):
    transfer = curl(proxy(nginx.https, env={"SSL_CERT_FILE": str(ca.cert)}).url())
    assert (transfer.body, transfer.headers["x-seen-sni"]) == (HELLO, "localhost")
    assert transfer.headers["x-seen-host"] == "localhost"


def test_the_upstream_name_is_verified(proxy, nginx, ca):
    assert_upstream_rejected(
        proxy(nginx.https, upstream_tls={"ca": ca.cert, "server_name": "wrong.test"}), "wrong.test"
    )


def test_verification_can_be_turned_off(proxy, nginx):
    transfer = curl(proxy(nginx.https, upstream_tls={"verify": False, "server_name": "any.test"}).url())
    assert (transfer.body, transfer.headers["x-seen-sni"]) == (HELLO, "any.test")


def test_a_self_signed_upstream_can_be_trusted(tmp_path, proxy, nginx):
    own = self_signed(tmp_path, "own")
    upstream = f"https://localhost:{proxy(nginx.http, tls=own.yaml).port}"
    assert curl(proxy(upstream, upstream_tls={"ca": own.cert}).url()).body == HELLO
    assert_upstream_rejected(proxy(upstream, upstream_tls={"ca": self_signed(tmp_path, "other").cert}), "certificate")


def test_certificates_reload(tmp_path, proxy, nginx, ca, other_ca, identity):
    cert, key = tmp_path / "live.crt", tmp_path / "live.key"
    shutil.copy(identity.cert, cert)
    shutil.copy(identity.key, key)
    tarpit = proxy(nginx.http, tls={"cert": "../live.crt", "key": "../live.key"})
    renewed = other_ca.issue("renewed")

    # Halfway through a renewal the pair does not match, and the old one stays in force.
    replace(cert, renewed.cert.read_text())
    wait_for(lambda: tarpit.metric("config_reloads_total", result="failure"), "the refusal")
    assert get_as("localhost", tarpit, ca.cert).body == HELLO

    replace(key, renewed.key.read_text())
    tarpit.expect("config_reloads_total", 1, result="success")
    assert get_as("localhost", tarpit, other_ca.cert).body == HELLO
    assert get_as("localhost", tarpit, ca.cert).exit == UNTRUSTED


def test_tcp_with_tls_to_the_upstream(proxy, nginx, ca):
    upstream = nginx.https.replace("https", "tls")
    transfer = curl(proxy(upstream, upstream_tls={"ca": ca.cert}).url("/large"))
    assert transfer.headers["x-seen-sni"] == "localhost"
    assert transfer.body == LARGE

    distrustful = proxy(upstream)
    assert curl(distrustful.url()).status == 0
    distrustful.expect("connection_errors_total", 1, cause="upstream_tls")


def test_tcp_with_tls_on_both_sides_passes_alpn_on(proxy, nginx, ca, identity):
    keys = {"tls": identity.yaml | {"alpn": ["h2", "http/1.1"]}, "upstream_tls": {"ca": ca.cert}}
    tarpit = proxy(nginx.https.replace("https", "tls"), **keys)
    for option, seen in (("--http2", "HTTP/2.0"), ("--http1.1", "HTTP/1.1")):
        assert get_as("localhost", tarpit, ca.cert, option).headers["x-seen-protocol"] == seen


def test_tcp_with_tls_from_the_caller(proxy, redis_port, ca, identity):
    tarpit = proxy(f"tcp://127.0.0.1:{redis_port}", tls=identity.yaml)
    assert run("redis-cli", "--tls", "--cacert", ca.cert, "-p", tarpit.port, "ping").stdout == "PONG\n"
