import java.net.*;
import java.net.http.*;

/** Prints the status of a GET, by the client that the first argument names. */
public class Get {
    public static void main(String[] arguments) throws Exception {
        var url = URI.create(arguments[1]);
        if (arguments[0].equals("HttpClient")) {
            var request = HttpRequest.newBuilder(url).build();
            System.out.println(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.discarding()).statusCode());
        } else {
            System.out.println(((HttpURLConnection) url.toURL().openConnection()).getResponseCode());
        }
    }
}
