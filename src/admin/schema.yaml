# What `tarpit schema` prints. It guides editors; `tarpit check` has the last word.
$schema: https://json-schema.org/draft/2020-12/schema
title: A tarpit rule file or experiment file
type: object
additionalProperties: false
properties:
  name: { $ref: "#/$defs/Text" }
  seed: { $ref: "#/$defs/Count" }
  proxies: &proxies { type: [object, "null"], additionalProperties: { $ref: "#/$defs/Proxy" } }
  services: { type: object, additionalProperties: { $ref: "#/$defs/Service" } }
  remote: { type: object, additionalProperties: { $ref: "#/$defs/Remote" } }
  processes: { type: object, additionalProperties: { $ref: "#/$defs/Process" } }
  load: { type: object, additionalProperties: { $ref: "#/$defs/Load" } }
  watch: { type: object, additionalProperties: { $ref: "#/$defs/Watch" } }
  rules: &rules { type: [object, "null"], additionalProperties: { $ref: "#/$defs/Rules" } }
  guards: &guards { type: [object, "null"], additionalProperties: { $ref: "#/$defs/Guards" } }
  phases:
    type: array
    items:
      type: object
      additionalProperties: false
      required: [name, for]
      properties: { name: { $ref: "#/$defs/Text" }, for: { $ref: "#/$defs/Time" }, rules: *rules, guards: *guards }
  variants:
    type: object
    additionalProperties:
      type: [object, "null"]
      additionalProperties: false
      properties:
        rules: *rules
        guards: *guards
        proxies: &changes { type: object, description: Laid over the top-level key of the same name. }
        services: *changes
        processes: *changes
        load: *changes
        watch: *changes
  sweep: { type: object, additionalProperties: { $ref: "#/$defs/Texts" } }
  expect: { type: [array, "null"], items: { $ref: "#/$defs/Condition" } }
  abort_if: { type: [array, "null"], items: { $ref: "#/$defs/Condition" } }

$defs:
  Text: &text { type: [string, number, boolean] }
  Texts: &texts { type: [string, number, array], items: *text }
  Flag: &flag { type: [boolean, string] }
  Count: &count { anyOf: [{ type: integer, minimum: 0 }, { type: string, pattern: '^\s*\d+\s*$|\$\{' }] }
  Time: &time
    description: A time with its unit, such as 200ms or 1m30s.
    anyOf: [{ type: string, pattern: '\d\s*[a-zA-Zµμ]|\$\{|^forever$' }, { const: 0 }]
  Size: &size { type: [integer, string], description: "A number of bytes, such as 4KiB." }
  Share: &share { type: string, pattern: '%|\$\{', description: "A share, such as 10%." }
  Stage: &stage { enum: [accept, request, response] }
  Point: { properties: &point { at: *stage, bytes: *size, messages: *count } }
  Latency:
    anyOf:
      - *time
      - type: object
        additionalProperties: false
        properties: &latency { by: *time, min: *time, max: *time, mean: *time, stddev: *time, p50: *time, p99: *time }
  Patterns:
    anyOf:
      - &pattern
        anyOf:
          - *text
          - { type: object, additionalProperties: false, required: [regex], properties: { regex: *text } }
      - { type: array, items: *pattern }
  Headers: &headers { type: object, additionalProperties: *texts }

  Matcher:
    type: object
    additionalProperties: false
    properties: &matcher
      method: *texts
      path: { $ref: "#/$defs/Patterns" }
      host: { $ref: "#/$defs/Patterns" }
      headers: { type: object, additionalProperties: { $ref: "#/$defs/Patterns" } }
      query: { type: object, additionalProperties: { $ref: "#/$defs/Patterns" } }
      body: &patterns { $ref: "#/$defs/Patterns" }
      sql: *patterns
      database: *patterns
      user: *patterns
      command: *texts
      key: *patterns
      type: *texts
      connection: { enum: [old, new] }
      age: *time
      client: *texts
      caller: { $ref: "#/$defs/Patterns" }
      route: *texts
      grpc: *texts
      status: *texts
      not: { anyOf: [{ $ref: "#/$defs/Matcher" }, { type: array, items: { $ref: "#/$defs/Matcher" } }] }

  Rules: { type: [array, "null"], items: { $ref: "#/$defs/Rule" } }
  Rule:
    description: One fault, plus when it fires.
    type: object
    additionalProperties: false
    oneOf:
      - required: [delay]
      - required: [hang]
      - required: [reset]
      - required: [close]
      - required: [respond]
      - required: [throttle]
      - required: [drip]
      - required: [corrupt]
      - required: [discard]
      - required: [outage]
      - required: [starve]
      - required: [edit]
    properties:
      name: *text
      match: { $ref: "#/$defs/Matcher" }
      chance: *share
      every: *count
      first: *count
      max_active: *count
      per: { enum: [connection, turn] }
      start: *time
      for: *time
      repeat: *time
      ramp: *time
      from: { type: string, description: An RFC 3339 time. }
      until: { type: string, description: An RFC 3339 time. }
      delay:
        description: Everything arrives later.
        anyOf: [*time, { <<: &keys { type: object, additionalProperties: false }, properties: { <<: [*latency, *point] } }]
      hang:
        description: Nothing passes until the caller leaves or the rule is lifted.
        anyOf: [*stage, { <<: *keys, properties: { <<: *point, scope: &scope { enum: [stream, connection] } } }]
      reset:
        description: TCP RST, or a reset HTTP/2 stream.
        anyOf: [*stage, { <<: *keys, properties: { <<: *point, after: *time, scope: *scope, code: *text } }]
      close:
        description: An orderly FIN.
        anyOf: [*stage, { <<: *keys, properties: { <<: *point, after: *time } }]
      respond:
        description: tarpit answers in the upstream's place.
        anyOf:
          - *text
          - <<: *keys
            properties:
              { <<: *point, status: *count, grpc_status: *text, headers: *headers, body: *text, after: *time,
                event: *text, error: *text, message: *text }
      edit:
        description: The real answer, with a header or a JSON field changed or missing.
        <<: *keys
        properties: { status: *count, headers: *headers, json: { type: object }, remove_headers: *texts, remove_json: *texts }
      throttle:
        description: Limits the rate, as in 64KiB/s.
        anyOf: [{ type: string }, { <<: *keys, required: [rate], properties: { <<: *point, rate: *text, shared: *flag } }]
      drip:
        description: Small pieces with gaps between them.
        <<: *keys
        required: [size, gap]
        properties: { <<: *point, size: *size, gap: *time }
      corrupt:
        description: Flipped bytes, or an answer that is not HTTP.
        anyOf: [&what { enum: [body, framing] }, { <<: *keys, properties: { <<: *point, what: *what, share: *share } }]
      discard:
        description: On TCP, bytes are taken and never delivered.
        anyOf: [*stage, { <<: *keys, properties: { <<: *point, share: *share, burst: *share, close_after: *time } }]
      outage: { description: The whole listener goes away., enum: [refuse, blackhole] }
      starve:
        description: The upstream acts as if it had only so many threads.
        anyOf: [*count, { <<: *keys, required: [workers], properties: { workers: *count, queue: *count, hold: *time } }]

  Guards: { type: [array, "null"], items: { $ref: "#/$defs/Guard" } }
  Guard:
    <<: *keys
    oneOf: [{ required: [timeout] }, { required: [bulkhead] }, { required: [retry] }, { required: [breaker] }, { required: [spool] }]
    properties:
      name: *text
      match: { $ref: "#/$defs/Matcher" }
      timeout:
        anyOf:
          - *time
          - { <<: *keys, properties: { after: *time, first_byte: *time, idle: *time, then: { enum: [respond, reset] } } }
      bulkhead: { anyOf: [*count, { <<: *keys, required: [max], properties: { max: *count, queue: *count } }] }
      retry:
        anyOf:
          - *count
          - { <<: *keys, properties: { attempts: *count, backoff: *time, "on": *texts, methods: *texts, max_body: *size } }
      breaker:
        anyOf:
          - *share
          - <<: *keys
            properties: { failure_rate: *share, slower_than: *time, window: *time, min_calls: *count, open_for: *time }
      spool:
        anyOf:
          - { type: string }
          - <<: *keys
            required: [dir]
            properties: { dir: *text, max_size: *size, max_body: *size, reply_to: *text, ordered: *flag, concurrency: *count,
              backoff: *time, max_backoff: *time, attempts: *count, give_up_after: *time, timeout: *time, keep: *time }

  ClientTls: &client_tls
    <<: *keys
    properties: { ca: *text, cert: *text, key: *text, server_name: *text, alpn: *texts, verify: *flag }
  Proxy:
    <<: *keys
    anyOf: [{ required: [listen, upstream] }, { required: [intercept] }]
    properties:
      <<: &shared_with_services
        listen: { <<: *text, description: "HOST:PORT, or a bare port on loopback." }
        rules: { $ref: "#/$defs/Rules" }
        guards: { $ref: "#/$defs/Guards" }
        envoy_headers:
          anyOf:
            - *flag
            - <<: *keys
              properties: { max_delay: *time, chance: *share, max_active: *count, match: { $ref: "#/$defs/Matcher" } }
      upstream: { <<: *text, description: "HOST:PORT, or unix:PATH, or a URL with http, https, h2c, tcp, tls, postgres, mysql, redis, rediss, dns or udp." }
      intercept: { <<: *texts, description: "In place of listen and upstream: all, HOST:PORT, HOST, :PORT, *.name or a range." }
      protocol: { enum: [auto, http, tcp, postgres, mysql, redis, dns] }
      always_replies: *flag
      routes:
        type: [object, "null"]
        additionalProperties: { <<: *keys, properties: { <<: *matcher, streaming: *flag } }
      host: *text
      upstream_tls: *client_tls
      tls:
        anyOf:
          - enum: [auto, "off", false]
          - <<: *keys
            properties:
              cert: *text
              key: *text
              sni: { type: array, items: { <<: *keys, properties: { cert: *text, key: *text } } }
              auto: { anyOf: [*flag, *texts] }
              client_ca: *text
              alpn: *texts

  Service:
    <<: *keys
    required: [routes]
    properties:
      <<: *shared_with_services
      workers: *count
      queue: *count
      routes: { type: object, additionalProperties: { type: [array, "null"], items: { $ref: "#/$defs/Step" } } }
  Step:
    <<: *keys
    minProperties: 1
    maxProperties: 1
    properties:
      work: { $ref: "#/$defs/Latency" }
      call: &calls
        anyOf: [*texts, { <<: *keys, required: [to], properties: { to: *texts, timeout: *time, handling: *text } }]
      parallel: *calls
      async: *calls
      send: *calls
      local: *text
      reply: { anyOf: [{ type: string }, { <<: *keys, properties: { size: *size, chunks: *count, gap: *time, status: *count } }] }
  Remote:
    anyOf: [*texts, { <<: *keys, required: [at], properties: { at: *texts, proxy: *text, token: *text, tls: *client_tls } }]
  Process:
    <<: *keys
    required: [command]
    properties: { command: *texts, env: { type: object, additionalProperties: *text }, ready: *text, ready_within: *time }
  Load:
    <<: *keys
    required: [to]
    properties:
      to: *text
      rate: { type: string, description: "Open loop, as in 100/s." }
      arrivals: { enum: [even, poisson] }
      users: *count
      think: { $ref: "#/$defs/Latency" }
      timeout: *time
      method: *text
      headers: *headers
      body: *text
      body_file: *text
      tls: *client_tls
      ok: *texts
  Watch: { <<: *keys, required: [url, metric], properties: { url: *text, metric: *text, tls: *client_tls } }
  Condition:
    type: object
    additionalProperties: *texts
    propertyNames:
      enum: [variant, phase, load, service, proxy, rule, guard, watch, sent, ok, failed, timed_out, success, throughput,
        goodput, mean, p50, p99, max, recovered_in, messages, rejected, wasted, busy_peak, queue_peak, requests, in_flight_peak,
        wrongly_aborted, stuck, fired, actions, backlog, backlog_peak, dead, min, last]
