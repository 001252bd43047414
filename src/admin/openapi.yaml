# Served at /api/openapi.json, with the definitions of schema.yaml added to its components.
openapi: 3.1.0
info:
  title: tarpit control API
  description: A change is in force when its answer arrives, and a refused one has changed nothing.
security: [{}, { token: [] }]
paths:
  /api/openapi.json:
    get:
      summary: This description
      responses:
        "200": { description: It., content: { application/json: { schema: { type: object } } } }
        default: &refused
          description: Refused, with the cause.
          content: { application/json: { schema: { $ref: "#/components/schemas/Error" } } }
  /api/proxies:
    get:
      summary: Every proxy, with what is armed and what is stuck
      responses:
        "200":
          description: The proxies, by name.
          content:
            application/json:
              schema:
                type: object
                properties:
                  proxies: { type: array, items: { $ref: "#/components/schemas/ProxyStatus" } }
                  findings: { type: array, items: { $ref: "#/components/schemas/Finding" } }
        default: *refused
  /api/rules:
    delete: &clear
      summary: Lift every rule, and end every lease. A file's rules stay lifted until the file is edited.
      responses:
        "200":
          description: What was lifted.
          content:
            application/json:
              schema:
                type: object
                properties:
                  lifted:
                    type: array
                    items: { type: object, properties: { proxy: &string { type: string }, rule: *string } }
        default: *refused
  /api/proxies/{proxy}:
    parameters: [&proxy { name: proxy, in: path, required: true, schema: *string }]
    get:
      summary: One proxy
      responses:
        "200": &proxy_status
          description: The proxy.
          content: { application/json: { schema: { $ref: "#/components/schemas/ProxyStatus" } } }
        default: *refused
    put:
      summary: Create or change a proxy. With port 0, the answer has the port that it got.
      description: Its rules and guards are leased. When that lease ends, a file's proxy gets its own settings back.
      parameters: [{ name: lease, in: query, description: As for a rule., schema: *string }]
      requestBody: { required: true, content: { application/json: { schema: { $ref: "#/components/schemas/Proxy" } } } }
      responses: { "200": *proxy_status, "201": *proxy_status, default: *refused }
    delete:
      summary: Remove a proxy. Its faults are lifted, and its connections finish their work.
      responses: { "204": { description: Removed. }, default: *refused }
  /api/proxies/{proxy}/rules:
    parameters: [*proxy]
    get:
      summary: A proxy's rules, in order
      responses:
        "200":
          description: The rules.
          content:
            application/json:
              schema:
                type: object
                properties: { rules: { type: array, items: { $ref: "#/components/schemas/RuleStatus" } } }
        default: *refused
    post: &put_rule
      summary: Arm a rule, named by its `name` or else by its content
      parameters:
        - name: lease
          in: query
          description: When to remove it, such as 30s, or `forever`. By default five minutes, after any end of its own.
          schema: *string
      requestBody: { required: true, content: { application/json: { schema: { $ref: "#/components/schemas/Rule" } } } }
      responses: &rule_responses
        "200":
          description: The rule.
          content: { application/json: { schema: { $ref: "#/components/schemas/RuleStatus" } } }
        default: *refused
    delete: { <<: *clear, summary: Lift every rule of this proxy }
  /api/proxies/{proxy}/rules/{name}:
    parameters: [*proxy, { name: name, in: path, required: true, schema: *string }]
    get: { summary: One rule and its counters, responses: *rule_responses }
    put: { <<: *put_rule, summary: "Arm a rule afresh, in place of any of that name" }
    delete: { summary: Lift a rule, responses: *rule_responses }
  /api/proxies/{proxy}/leases/{holder}:
    parameters: [*proxy, { name: holder, in: path, required: true, schema: *string }]
    put:
      summary: Make these all of the holder's rules and guards, for a time. Repeating it renews them.
      description: Unchanged rules keep their counters. Once someone has cleared the lease, renewals get 409.
      parameters: [{ name: dry_run, in: query, description: Only validate., schema: { type: boolean } }]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [for]
              properties:
                for: { $ref: "#/components/schemas/Time" }
                rules: { $ref: "#/components/schemas/Rules" }
                guards: { $ref: "#/components/schemas/Guards" }
      responses:
        "200": &readings
          description: The counters from just before the change.
          content: { application/json: { schema: { $ref: "#/components/schemas/Readings" } } }
        "204": { description: A dry run found nothing wrong. }
        default: *refused
    delete: { summary: End the lease, responses: { "200": *readings, default: *refused } }
  /api/spool:
    get:
      summary: How many messages each spool has in each state
      parameters: [&of_proxy { name: proxy, in: query, schema: *string }]
      responses: &object
        "200": { description: As the summary says., content: { application/json: { schema: { type: object } } } }
        default: *refused
  /api/spool/messages:
    get:
      summary: The `total` number of such messages, and the first `messages` of each spool
      parameters:
        - *of_proxy
        - &state { name: state, in: query, schema: { enum: [waiting, stranded, replying, delivered, dead] } }
        - { name: after, in: query, description: A message's number., schema: { type: integer } }
        - { name: limit, in: query, schema: { type: integer, default: 100, maximum: 10000 } }
      responses: *object
    delete:
      summary: Delete the messages in a state, and say how many were `purged`
      parameters: [*of_proxy, &needs_state { <<: *state, required: true }]
      responses: *object
  /api/spool/messages/retry:
    post:
      summary: Try the messages in a state afresh, and say how many were `retried`
      parameters:
        - *of_proxy
        - *needs_state
        - &redirect { name: redirect, in: query, description: Send them to the present upstream., schema: { type: boolean } }
      responses: *object
  /api/spool/messages/{id}:
    parameters: [&id { name: id, in: path, required: true, schema: *string }]
    get:
      summary: One message's request, or its reply once it has one, with credentials hidden
      parameters: [{ name: body, in: query, description: "With its body, as it is.", schema: { type: boolean } }]
      responses: *object
    delete: { summary: Delete one message, responses: *object }
  /api/spool/messages/{id}/retry:
    parameters: [*id]
    post: { summary: Try one message afresh, parameters: [*redirect], responses: *object }
components:
  securitySchemes: { token: { type: http, scheme: bearer } }
  schemas:
    Error: { type: object, required: [error, status], properties: { error: *string, status: &integer { type: integer } } }
    ProxyStatus:
      type: object
      properties:
        name: *string
        listen: { type: [string, "null"], description: Null for a proxy that intercepts. }
        intercept:
          type: object
          properties:
            patterns: *string
            protocols: { type: array, items: *string }
            callers: { type: object, additionalProperties: *integer, description: Connects by caller. }
        upstream: *string
        listening: { type: boolean }
        source: *string
        connections_open: *integer
        unread: { type: object, additionalProperties: *integer, description: "Database connections relayed as raw TCP, by reason." }
        in_flight: *integer
        stuck: { <<: *integer, description: In flight for over a second. }
        oldest_in_flight_seconds: &number { type: number }
        latency: &sum { type: object, description: Of all that have ended., properties: { count: *integer, seconds: *number } }
        upstream_latency: { <<: *sum, description: "Of those sent upstream, without injected time." }
        requests: { <<: &counts { type: object, additionalProperties: *integer }, description: By outcome. }
        rules: { type: array, items: { $ref: "#/components/schemas/RuleStatus" } }
        guards:
          type: array
          items: { type: object, properties: { name: *string, description: *string, actions: *integer, skipped: { type: boolean } } }
    Finding:
      type: object
      properties: { kind: *string, subject: *string, text: *string, evidence: { type: object, additionalProperties: *number } }
    RuleStatus:
      description: The rule's own keys, and these. It can be put again as it is.
      type: object
      properties:
        name: *string
        description: *string
        source: *string
        armed: { type: boolean, description: False outside the times that its time keys allow. }
        skipped: { type: boolean, description: It makes no sense for the protocol that the destination speaks. }
        matched: *integer
        fired: *integer
        active: *integer
        expires_in_seconds: { type: [number, "null"] }
    Readings:
      description: The counters count from the start of the process.
      type: object
      properties:
        instance: { <<: *integer, description: Changes when the process restarts. }
        requests: *integer
        ok: *integer
        wrongly_aborted: *integer
        in_flight_peak: { <<: *integer, description: Since readings were last taken. }
        stuck: { <<: *integer, description: "Stopped by a fault now, or in flight for over a second and twice as long as any success." }
        fired: { <<: *counts, description: By rule. }
        actions: { <<: *counts, description: By guard. }
