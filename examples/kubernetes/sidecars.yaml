# A service, `shop`, with a tarpit on each side of it. See docs/deploying.md.
#
#   callers -> tarpit-inbound :8000 -> shop :8080 -> tarpit-outbound :8081 -> inventory
apiVersion: v1
kind: ConfigMap
metadata:
  name: shop-tarpit
data:
  outbound.yaml: |
    proxies:
      inventory:
        listen: 127.0.0.1:8081
        upstream: http://inventory:8080
        host: upstream
        rules:
          # Only requests that ask for it, so that applying this file breaks nothing.
          - { name: slow-on-request, match: { headers: { x-chaos: slow } }, delay: 200ms }
  inbound.yaml: |
    proxies:
      shop:
        listen: 0.0.0.0:8000
        upstream: http://127.0.0.1:8080
        rules:
          - { name: fail-on-request, match: { headers: { x-chaos: fail } }, respond: 503 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 3
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop }
    spec:
      # With `restartPolicy: Always` these are sidecars: ready before `shop` starts, and stopped after it.
      # They have no CPU limit, because throttling would add delays that no rule asked for.
      initContainers:
        - name: tarpit-outbound
          image: tarpit:0.1.0
          restartPolicy: Always
          args:
            - run
            - /etc/tarpit/outbound.yaml
            - --admin=0.0.0.0:8474
            - --metrics=0.0.0.0:9474
            - --max-buffer=64MiB
            - --threads=1
            - --log-format=json
          env:
            - name: TARPIT_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: tarpit-admin, key: token }
          ports:
            - { name: admin-out, containerPort: 8474 }
            - { name: metrics-out, containerPort: 9474 }
          startupProbe:
            httpGet: { path: /readyz, port: metrics-out }
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: { path: /readyz, port: metrics-out }
          livenessProbe:
            httpGet: { path: /healthz, port: metrics-out }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: tarpit-rules, mountPath: /etc/tarpit, readOnly: true }
        - name: tarpit-inbound
          image: tarpit:0.1.0
          restartPolicy: Always
          args:
            - run
            - /etc/tarpit/inbound.yaml
            - --admin=0.0.0.0:8475
            - --metrics=0.0.0.0:9475
            - --max-buffer=64MiB
            - --threads=1
            - --log-format=json
          env:
            - name: TARPIT_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: tarpit-admin, key: token }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: admin-in, containerPort: 8475 }
            - { name: metrics-in, containerPort: 9475 }
          startupProbe:
            httpGet: { path: /readyz, port: metrics-in }
            periodSeconds: 1
            failureThreshold: 30
          readinessProbe:
            httpGet: { path: /readyz, port: metrics-in }
          livenessProbe:
            httpGet: { path: /healthz, port: metrics-in }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: tarpit-rules, mountPath: /etc/tarpit, readOnly: true }
      containers:
        # Your service.
        - name: shop
          image: shop:1.0.0
          env:
            - { name: INVENTORY_URL, value: "http://127.0.0.1:8081" }
          # Not through tarpit, so that an inbound fault does not fail the probe.
          readinessProbe:
            tcpSocket: { port: 8080 }
      volumes:
        # Mounted as a folder. A `subPath` mount would never see an edit.
        - name: tarpit-rules
          configMap: { name: shop-tarpit }
---
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  selector: { app: shop }
  ports:
    - { name: http, port: 80, targetPort: 8000 }
---
# Headless: the name resolves to every replica, for experiments and for scraping.
apiVersion: v1
kind: Service
metadata:
  name: shop-sidecars
spec:
  clusterIP: None
  # A replica that a fault has made unready has to stay in the experiment.
  publishNotReadyAddresses: true
  selector: { app: shop }
  ports:
    - { name: admin-out, port: 8474 }
    - { name: admin-in, port: 8475 }
    - { name: metrics-out, port: 9474 }
    - { name: metrics-in, port: 9475 }
