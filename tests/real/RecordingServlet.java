import jakarta.servlet.http.*;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.*;
import java.security.*;
import java.util.*;

/** Tomcat's application. recording_servers.py describes the files that it reads and writes. */
public class RecordingServlet extends HttpServlet {
    @Override
    protected void service(HttpServletRequest request, HttpServletResponse response) throws IOException {
        var query = request.getQueryString();
        var target = request.getRequestURI() + (query == null ? "" : "?" + query);
        var digest = sha256(request.getInputStream().readAllBytes());
        var record = new StringJoiner("\t", "", "\n").add("" + request.getRemotePort());
        record.add(request.getProtocol()).add(request.getMethod()).add(target).add(digest);
        var host = request.getServerName() + ":" + request.getServerPort();
        if (request.getHeader("host") == null) {
            record.add(":authority: " + host);
        }
        for (var name : Collections.list(request.getHeaderNames())) {
            Collections.list(request.getHeaders(name)).forEach(value -> record.add(name + ": " + value));
        }
        Files.writeString(Path.of("record"), record.toString(), StandardCharsets.ISO_8859_1, StandardOpenOption.APPEND);

        var answer = target.split("[/?]")[1];
        var head = Files.readAllLines(Path.of("answers", answer + ".head"), StandardCharsets.ISO_8859_1);
        response.setStatus(Integer.parseInt(head.get(0).substring(0, 3)));
        for (var line : head.subList(1, head.size())) {
            var header = line.split(": ", 2);
            response.addHeader(header[0], header[1].replace("ORIGIN", request.getScheme() + "://" + host));
        }
        Files.copy(Path.of("answers", answer + ".body"), response.getOutputStream());
        response.flushBuffer();
        if (answer.equals("crash")) {
            throw new IOException("the application crashed");
        }
    }

    static String sha256(byte[] body) {
        try {
            return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(body));
        } catch (NoSuchAlgorithmException error) {
            throw new IllegalStateException(error);
        }
    }
}
