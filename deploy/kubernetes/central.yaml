# Written by `make generate` from deploy/helm/kvbus, with the values in deploy/helm/manifests/central.yaml.
# One bridge for all the Pods of a headless service, here named trtllm.
---
# Source: kvbus/templates/network-policies.yaml
# These engines serve their events, which hold prompt tokens, on the same port as requests. So only the bridge, routers,
# gateways and the engines themselves may reach them. To admit more, add a policy of your own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvbus-engines-0
  labels: {kvbus/policy: engines}
spec:
  podSelector: {"matchExpressions":[],"matchLabels":{"app":"trtllm"}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: kvbus-bridge}
        - podSelector: {"matchExpressions":[],"matchLabels":{"app":"trtllm"}}
        - podSelector:
            matchExpressions: [{key: app, operator: In, values: [kvbus-router, kvbus-picker]}]
        - podSelector:
            matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: Exists}]
        - podSelector:
            matchExpressions: [{key: gateway.envoyproxy.io/owning-gateway-name, operator: Exists}]

---
# Source: kvbus/templates/bridge.yaml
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
    follow_dns = true
    url = "http://trtllm:8000"
---
# Source: kvbus/templates/bus.yaml
# The one DNS name by which consumers find every bridge.
apiVersion: v1
kind: Service
metadata:
  name: kvbus-bus
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a bridge says for itself whether its workers are live
  selector: {kvbus/bridge: "true"}
  ports:
    - {name: updates, port: 7600}
    - {name: snapshots, port: 7601}
    - {name: metrics, port: 7610}

---
# Source: kvbus/templates/bridge.yaml
# An engine must have one bridge. A StatefulSet starts a Pod only once the old one is known to be gone, in an update
# too. A Deployment does not wait after an eviction or the loss of a node, even with the Recreate strategy.
# There is no disruption budget, as it could only block a node's drain. Routers go by load while the bridge is away.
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
      annotations:
        # The bridge reloads its [[worker]] tables, but needs a restart for the other settings.
        kvbus/settings: "40da000127eb4ef9"
    spec:
      enableServiceLinks: false # they would set variables such as KVBUS_BUS_PORT and VLLM_PORT
      automountServiceAccountToken: false
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: bridge
          image: kvbus:0.1.0
          args: [bridge, --config, /etc/kvbus/kvbus.toml, --metrics, "0.0.0.0:7610", --log-format, json]
          env:
            - {name: XDG_STATE_HOME, value: /var/lib/kvbus}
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
            requests:
              cpu: "1"
              memory: 512Mi
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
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
