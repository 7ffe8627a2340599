# Written by `make generate` from deploy/helm/kvbus, with the values in deploy/helm/manifests/picker.yaml.
# Two endpoint pickers and a bridge for an InferencePool, here named vllm. It takes the place of central.yaml.
---
# Source: kvbus/templates/network-policies.yaml
# The engines' events hold prompt tokens, so only the bridge may reach their ports. Requests, KV transfers and probes
# use other ports, which stay open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvbus-engines-0
  labels: {kvbus/policy: engines}
spec:
  podSelector: {"matchLabels":{"app":"vllm"}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: kvbus-bridge}
    - ports:
        - {port: 8000}
        - {port: 1, endPort: 5556}
        - {port: 5600, endPort: 65535}
        - {protocol: UDP}
---
# Source: kvbus/templates/network-policies.yaml
# The picker takes no key, and tells its caller how much of a prompt is cached. So only the gateway may call it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kvbus-picker
  labels: {kvbus/policy: picker}
spec:
  podSelector:
    matchLabels: {app: kvbus-picker}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9003}, {port: 9090}] # health, and the HTTP routes, which have the token
    - ports: [{port: 9002}]
      from:
        - podSelector:
            matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: Exists}]
        - podSelector:
            matchExpressions: [{key: gateway.envoyproxy.io/owning-gateway-name, operator: Exists}]

---
# Source: kvbus/templates/front-ends.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvbus-picker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # no router is ready while no engine is, which must not block a node's drain
  selector:
    matchLabels: {app: kvbus-picker}
---
# Source: kvbus/templates/rbac.yaml
# Only the bridge talks to the API server. Routers and pickers learn of the Pods from the bus.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kvbus-bridge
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
    engine = "vllm"
    pool = "vllm"
---
# Source: kvbus/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kvbus-bridge
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: ["vllm"]
    verbs: [list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferencemodelrewrites, inferenceobjectives]
    verbs: [list, watch]
---
# Source: kvbus/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kvbus-bridge
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kvbus-bridge}
subjects:
  - kind: ServiceAccount
    name: kvbus-bridge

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
# Source: kvbus/templates/front-ends.yaml
apiVersion: v1
kind: Service
metadata:
  name: kvbus-picker
spec:
  selector: {app: kvbus-picker}
  ports:
    - {name: grpc-ext-proc, port: 9002, appProtocol: http2}
    - {name: metrics, port: 9090}
---
# Source: kvbus/templates/front-ends.yaml
# The replicas are given only the bus. With engines, each would run a bridge of its own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvbus-picker
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: kvbus-picker}
  template:
    metadata:
      labels: {app: kvbus-picker}
    spec:
      enableServiceLinks: false # they would set variables such as KVBUS_BUS_PORT and VLLM_PORT
      automountServiceAccountToken: false
      # For preStop, 2 s of being unready, --grace, and a little to spare.
      terminationGracePeriodSeconds: 130
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: kvbus-picker}
      containers:
        - name: picker
          image: kvbus:0.1.0
          args: [picker, --bus, "tcp://kvbus-bus:7600", --host, "0.0.0.0", --port, "9002", --grace, "120"]
          env:
            - name: KVBUS_ROUTER_TOKEN
              valueFrom:
                secretKeyRef: {name: kvbus, key: token}
            - name: KVBUS_SECRET
              valueFrom:
                secretKeyRef: {name: kvbus, key: secret}
          ports:
            - {name: grpc-ext-proc, containerPort: 9002}
            - {name: grpc-health, containerPort: 9003}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            grpc: {port: 9003, service: readiness}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 9003, service: liveness}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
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
      serviceAccountName: kvbus-bridge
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
