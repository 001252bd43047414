import jakarta.servlet.http.*;
import java.io.IOException;
import java.net.*;

/** A Tomcat application that answers with the status of the URL in its query. */
public class Relay extends HttpServlet {
    @Override
    protected void service(HttpServletRequest request, HttpServletResponse response) throws IOException {
        response.setStatus(((HttpURLConnection) new URL(request.getQueryString()).openConnection()).getResponseCode());
    }
}
