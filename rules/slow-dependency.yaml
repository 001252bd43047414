# Every call takes two seconds longer. Does the caller's pool hold, and do its other routes stay fast?
proxies:
  slow-dependency:
    listen: 8081
    upstream: localhost:8080
    rules:
      - name: slow
        delay: 2s
