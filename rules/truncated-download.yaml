# A download ends politely after 64 KiB. Does the caller notice, or keep the fragment as if it were whole?
proxies:
  truncated-download:
    listen: 8086
    upstream: localhost:8080
    rules:
      - name: cut-short
        match: { method: GET }
        close: { at: response, bytes: 64KiB }
