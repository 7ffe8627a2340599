# Written by `make generate` from deploy/helm/kvbus, with the values in deploy/helm/manifests/sidecar.yaml.
# A bridge in each engine's Pod.
---
# Source: kvbus/templates/network-policies.yaml
# The engine's events hold prompt tokens, so their ports stay closed. Other engines may reach the rest, for KV transfers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
  labels: {kvbus/policy: engines}
spec:
  podSelector:
    matchLabels: {app: vllm}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 7600}, {port: 7601}, {port: 7610}]
    - from:
        - podSelector:
            matchLabels: {kvbus/bridge: "true"}
      ports:
        - {port: 1, endPort: 5556}
        - {port: 5600, endPort: 65535}
        - {protocol: UDP}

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
# Source: kvbus/templates/sidecar.yaml
# The bridge reads only its own Pod's engine, so no upgrade can give an engine two bridges.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm, kvbus/bridge: "true"}
    spec:
      enableServiceLinks: false # they would set variables such as KVBUS_BUS_PORT and VLLM_PORT
      initContainers:
        - name: bridge
          restartPolicy: Always # a sidecar: it starts before the engine, and stops after it
          image: kvbus:0.1.0
          command: [sh, -c, 'printenv CONFIG > kvbus.toml && exec kvbus "$@"', sh]
          args: [bridge, --config, kvbus.toml, --metrics, "0.0.0.0:7610", --log-format, json]
          env:
            - {name: XDG_STATE_HOME, value: /var/lib/kvbus}
            - name: KVBUS_SECRET
              valueFrom:
                secretKeyRef: {name: kvbus, key: secret}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: CONFIG
              value: |
                bus = "tcp://0.0.0.0:7600"
                checkpoint = "state"

                [[worker]]
                engine = "vllm"
                url = "http://127.0.0.1:8000"
                advertise_url = "http://$(POD_IP):8000"
          ports:
            - {name: metrics, containerPort: 7610}
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: state, mountPath: /var/lib/kvbus}
      containers:
        - args:
          - --kv-events-config
          - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5558"}'
          command:
          - vllm
          - serve
          - org/model
          image: vllm/vllm-openai:latest
          name: engine
          readinessProbe:
            httpGet:
              path: /health
              port: 8000
          resources:
            limits:
              nvidia.com/gpu: "1"
      volumes:
        - name: state
          emptyDir: {}
