# One bridge for all the pods of a headless service, here named trtllm.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvbus-bridge
data:
  kvbus.toml: |
    bus = "tcp://0.0.0.0:7600"
    checkpoint = "state"

    [[worker]]
    engine = "trtllm"
    url = "http://trtllm:8000"
    follow_dns = true
---
# A polled engine must have one reader. A StatefulSet starts a pod only once the old one is known to be gone.
# A Deployment does not wait after an eviction or the loss of a node, even with the Recreate strategy.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kvbus-bridge
spec:
  replicas: 1 # never more; to scale, give another StatefulSet other engines
  serviceName: kvbus-bus
  selector:
    matchLabels: {app: kvbus-bridge}
  template:
    metadata:
      labels: {app: kvbus-bridge, kvbus/bridge: "true"}
    spec:
      enableServiceLinks: false # they would set KVBUS_* variables
      automountServiceAccountToken: false
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: bridge
          image: kvbus:0.1.0
          args: [bridge, --config, /etc/kvbus/kvbus.toml, --metrics, "0.0.0.0:7610", --log-format, json]
          env:
            - name: KVBUS_SECRET
              valueFrom:
                secretKeyRef: {name: kvbus, key: secret}
          ports:
            - {name: metrics, containerPort: 7610}
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/kvbus, readOnly: true}
            - {name: state, mountPath: /var/lib/kvbus}
      volumes:
        - name: config
          configMap: {name: kvbus-bridge}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
