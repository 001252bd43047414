# Hangs a fifth of the calls from every replica of sidecars.yaml to `inventory`, and asks whether browsing survives.
# Applying this file starts the experiment. See docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shop-game-day
data:
  experiment.yaml: |
    name: Browsing survives a hung inventory
    remote:
      inventory: [http://shop-sidecars:8474]
    load:
      checkout: { to: http://shop:80/checkout, rate: 20/s, timeout: 2s }
      browse: { to: http://shop:80/browse, rate: 50/s, timeout: 2s }
    phases:
      - { name: steady, for: 1m }
      - name: outage
        for: 2m
        rules: { inventory: [{ name: stuck, hang: request, chance: 20% }] }
      - { name: recovery, for: 1m }
    abort_if:
      - { load: browse, success: "< 80%" }
    expect:
      - { load: browse, success: ">= 99%" }
      - { phase: recovery, load: checkout, success: ">= 95%" }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: shop-game-day
spec:
  # A failed experiment is a result. A retry would inject the faults again.
  backoffLimit: 0
  activeDeadlineSeconds: 600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: experiment
          image: tarpit:0.1.0
          args:
            - experiment
            - /etc/tarpit/experiment.yaml
            - --admin=off
            - --threads=1
          env:
            - name: TARPIT_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: tarpit-admin, key: token }
          resources:
            requests: { cpu: 250m, memory: 64Mi }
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
            - { name: experiment, mountPath: /etc/tarpit, readOnly: true }
      volumes:
        - name: experiment
          configMap: { name: shop-game-day }
