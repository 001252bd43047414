"""A gunicorn application that answers with the status of the URL in its query, or with 200 if there is none."""

import requests


def application(environ, start_response):
    url = environ["QUERY_STRING"]
    start_response(f"{requests.get(url).status_code if url else 200} Status", [("Content-Length", "0")])
    return []
