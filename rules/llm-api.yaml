# A model's API under strain. Every fourth call is rate-limited. Of the streams that begin, one in three sends an error
# after its fifth event, although its status was 200. Does the caller take half an answer for a whole one?
proxies:
  llm-api:
    listen: 8090
    upstream: http://localhost:8080
    rules:
      - name: rate-limit
        respond:
          status: 429
          headers: { retry-after: 2, content-type: application/json }
          body: '{"error": {"type": "rate_limit_error", "message": "Too many requests"}}'
        every: 4
      - name: broken-stream
        respond: { messages: 5, event: error, body: '{"error": {"type": "overloaded_error", "message": "Overloaded"}}' }
        every: 3
