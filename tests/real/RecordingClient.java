import java.io.*;
import java.net.URI;
import java.net.http.*;
import java.net.http.HttpRequest.BodyPublishers;
import java.nio.charset.StandardCharsets;
import java.nio.file.*;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.util.*;
import javax.net.ssl.*;

/** Takes MODE ORIGIN CA, and makes calls with one HttpClient. recording_clients.py describes its files. */
public class RecordingClient {
    public static void main(String[] args) throws Exception {
        var builder = HttpClient.newBuilder().sslContext(trusting(args[2]));
        var client = (args[0].equals("http1") ? builder.version(HttpClient.Version.HTTP_1_1) : builder).build();
        for (var line : Files.readAllLines(Path.of("calls"), StandardCharsets.ISO_8859_1)) {
            var call = line.split("\t");
            var head = new ArrayList<String>();
            try {
                var response = client.send(request(args[1], call), HttpResponse.BodyHandlers.ofByteArray());
                var version = response.version() == HttpClient.Version.HTTP_2 ? "HTTP/2" : "HTTP/1.1";
                head.add(version + " " + response.statusCode());
                response.headers().map().forEach((name, all) -> all.forEach(value -> head.add(name + ": " + value)));
                Files.write(Path.of(call[0] + ".body"), response.body());
            } catch (IOException | IllegalArgumentException error) {
                head.add("error " + error.getClass().getName());
            }
            Files.write(Path.of(call[0] + ".head"), head, StandardCharsets.ISO_8859_1);
        }
        // The client's selector thread would delay an ordinary exit.
        Runtime.getRuntime().halt(0);
    }

    static HttpRequest request(String origin, String[] call) throws IOException {
        var body = Files.readAllBytes(Path.of(call[0] + ".sent"));
        var publisher = call[3].equals("chunked")
                ? BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(body))
                : BodyPublishers.ofByteArray(body);
        var request = HttpRequest.newBuilder(URI.create(origin + call[2]));
        // Java waits for a 100 without limit, and over HTTP/2, which TLS brings, no server here sends it one.
        request.expectContinue(call[3].equals("expect") && origin.startsWith("http:"));
        if (!call[1].equals("GET")) {
            request.method(call[1], call[3].equals("none") ? BodyPublishers.noBody() : publisher);
        }
        for (var line : Arrays.copyOfRange(call, 4, call.length)) {
            var header = line.split(": ", 2);
            request.header(header[0], header[1]);
        }
        return request.build();
    }

    static SSLContext trusting(String ca) throws Exception {
        var store = KeyStore.getInstance("JKS");
        store.load(null, null);
        var certificate = CertificateFactory.getInstance("X.509").generateCertificate(new FileInputStream(ca));
        store.setCertificateEntry("ca", certificate);
        var trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(store);
        var context = SSLContext.getInstance("TLS");
        context.init(null, trust.getTrustManagers(), null);
        return context;
    }
}
