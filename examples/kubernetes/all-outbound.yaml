# A service, `orders`, whose outbound TCP connections all pass through tarpit. See docs/interception.md.
#
#   orders -> netfilter redirect -> tarpit :15001 -> wherever the connection was going
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-redirect
data:
  redirect.nft: |
    table inet tarpit {
      chain output {
        type nat hook output priority -100;
        # tarpit's own connections must not come back to it, so no other container may run as this user.
        meta skuid 4747 return
        oif lo return
        meta l4proto tcp redirect to :15001
      }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 1
  selector:
    matchLabels: { app: orders }
  template:
    metadata:
      labels: { app: orders }
    spec:
      initContainers:
        - name: redirect
          # Any image with `nft` will do, and one that has it already needs no download.
          image: alpine:3
          command: [sh, -c, apk add --no-cache nftables && nft -f /etc/redirect/redirect.nft]
          securityContext:
            runAsUser: 0
            capabilities: { add: [NET_ADMIN] }
          volumeMounts:
            - { name: redirect, mountPath: /etc/redirect, readOnly: true }
        # With `restartPolicy: Always` this is a sidecar: ready before `orders` starts, and stopped after it.
        - name: tarpit
          image: tarpit:0.1.0
          restartPolicy: Always
          args:
            - run
            - --gateway=127.0.0.1:15001
            - --gateway=[::1]:15001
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
            - { name: admin, containerPort: 8474 }
            - { name: metrics, containerPort: 9474 }
          startupProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 1
            failureThreshold: 30
          resources:
            requests: { cpu: 100m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsUser: 4747
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      containers:
        - name: orders
          image: orders:latest
      volumes:
        - name: redirect
          configMap: { name: orders-redirect }
