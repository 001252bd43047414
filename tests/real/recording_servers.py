"""Real servers that give the same answers, and record each request as they saw it.

An application runs in a folder of its own. It answers `/NAME...` with `answers/NAME.head` and `answers/NAME.body`,
puts its own origin in place of ORIGIN, and fails after the body of `crash`. Before it answers, it adds a line to
`record`, with tabs between the peer's port, the version, the method, the target, the body's SHA-256 and each header.
"""

from dataclasses import dataclass
from pathlib import Path

from support import Process, accepts, free_ports, run

HERE = Path(__file__).resolve().parent
CATALINA_HOME = Path("/usr/share/tomcat10")
# These make a JVM start sooner and use less of a small machine.
JVM = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]

SERVER_XML = """
<Server port="-1"><Service name="Catalina">
  <Connector address="127.0.0.1" port="{0}" {common}>{http2}</Connector>
  <Connector address="127.0.0.1" port="{1}" {common} SSLEnabled="true" scheme="https" secure="true">
    {http2}
    <SSLHostConfig><Certificate certificateFile="{identity.cert}" certificateKeyFile="{identity.key}"/></SSLHostConfig>
  </Connector>
  <Engine name="Catalina" defaultHost="localhost"><Host name="localhost" autoDeploy="false"/></Engine>
</Service></Server>
"""

WEB_XML = """
<web-app xmlns="https://jakarta.ee/xml/ns/jakartaee" version="6.0" metadata-complete="true">
  <absolute-ordering/>
  <servlet><servlet-name>all</servlet-name><servlet-class>RecordingServlet</servlet-class></servlet>
  <servlet-mapping><servlet-name>all</servlet-name><url-pattern>/*</url-pattern></servlet-mapping>
</web-app>
"""

# nginx cannot log every header, so it hands each request to Node, with the ones that it would consume.
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    client_max_body_size 0;
    ssl_certificate {identity.cert};
    ssl_certificate_key {identity.key};
    proxy_http_version 1.1;
    proxy_buffering off;
    proxy_set_header Host $http_host;
    proxy_set_header x-forwarded-proto $scheme;
    proxy_set_header x-peer "$remote_port $server_protocol";
    proxy_set_header x-expect $http_expect;
    server {{
        listen 127.0.0.1:{0};
        listen 127.0.0.1:{1} http2;
        listen 127.0.0.1:{2} ssl http2;
        location / {{ proxy_pass http://127.0.0.1:{node}; }}
    }}
}}
"""


@dataclass
class Server:
    """`ports` has a port for each scheme that `upstream` can take."""

    folder: Path
    ports: dict

    def take_record(self):
        """The lines since the last time, as lists of fields."""
        record = self.folder / "record"
        lines = record.read_text("latin-1").split("\n")[:-1]
        record.write_text("")
        return [line.split("\t") for line in lines]


def start_all(stack, folder, answers, identity):
    """Starts every server on an ExitStack. `answers` maps a name to the lines of a head, and a body."""
    processes = []

    def prepare(name, *schemes):
        server = Server(folder / name, dict(zip(schemes, free_ports(len(schemes)), strict=True)))
        (server.folder / "answers").mkdir(parents=True)
        (server.folder / "record").touch()
        for answer, (head, body) in answers.items():
            (server.folder / f"answers/{answer}.head").write_text("\n".join(head), "latin-1")
            (server.folder / f"answers/{answer}.body").write_bytes(body)
        return server

    def start(server, *command, **options):
        log = folder / f"{len(processes)}.log"
        processes.append(process := stack.enter_context(Process(log, *command, cwd=server.folder, **options)))
        process.wait_until(lambda: all(map(accepts, server.ports.values())), f"{command[0]} to listen")
        return process

    node = prepare("node", "http", "h2c", "https")
    start(node, "node", HERE / "recording_server.mjs", identity.cert, identity.key, *node.ports.values())

    nginx = prepare("nginx", "http", "h2c", "https")
    conf = nginx.folder / "nginx.conf"
    conf.write_text(NGINX.format(*nginx.ports.values(), node=node.ports["http"], identity=identity))
    start(nginx, "nginx", "-p", nginx.folder, "-c", conf)
    # Node keeps the record for nginx.
    nginx.folder = node.folder

    # The default worker closes the connection after each answer.
    gunicorn = prepare("gunicorn", "http")
    options = ["--bind", f"127.0.0.1:{gunicorn.ports['http']}", "--pythonpath", HERE]
    start(gunicorn, "gunicorn", *options, "recording_wsgi:application")

    tomcat = prepare("tomcat", "http", "https")
    write_catalina_base(tomcat, identity)
    env = {"CATALINA_BASE": str(tomcat.folder), "CATALINA_OPTS": " ".join(JVM)}
    start(tomcat, CATALINA_HOME / "bin/catalina.sh", "run", env=env).wait_log("Server startup in")
    tomcat.ports["h2c"] = tomcat.ports["http"]

    return {"node": node, "nginx": nginx, "gunicorn": gunicorn, "tomcat": tomcat}


def write_catalina_base(tomcat, identity):
    """Needs nothing from /etc/tomcat10, which an ordinary user cannot read."""
    assert CATALINA_HOME.exists(), "Tomcat is missing; .ci/run installs it"
    conf, application = tomcat.folder / "conf", tomcat.folder / "webapps/ROOT/WEB-INF"
    for path in (conf, application, tomcat.folder / "temp"):
        path.mkdir(parents=True)
    parts = {
        # By default Tomcat refuses these four unescaped, and it would then see nothing to compare.
        "common": 'relaxedPathChars="&quot;&lt;&gt;`" relaxedQueryChars="&quot;&lt;&gt;`"',
        "http2": '<UpgradeProtocol className="org.apache.coyote.http2.Http2Protocol"/>',
    }
    (conf / "server.xml").write_text(SERVER_XML.format(*tomcat.ports.values(), identity=identity, **parts))
    (application / "web.xml").write_text(WEB_XML)
    javac(HERE / "RecordingServlet.java", application / "classes", "-cp", CATALINA_HOME / "lib/servlet-api.jar")


def javac(source, folder, *options):
    run("javac", *(f"-J{flag}" for flag in JVM), *options, "-d", folder, source, check=True)
