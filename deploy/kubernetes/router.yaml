# Written by `make generate` from deploy/helm/kvbus, with the values in deploy/helm/manifests/router.yaml.
# Two routers, for the bridges of central.yaml or sidecar.yaml.
---
# Source: kvbus/templates/front-ends.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvbus-router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # no router is ready while no engine is, which must not block a node's drain
  selector:
    matchLabels: {app: kvbus-router}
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
  name: kvbus-router
spec:
  selector: {app: kvbus-router}
  ports:
    - {name: http, port: 8090}
---
# Source: kvbus/templates/front-ends.yaml
# The replicas are given only the bus. With engines, each would run a bridge of its own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvbus-router
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: kvbus-router}
  template:
    metadata:
      labels: {app: kvbus-router}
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
            matchLabels: {app: kvbus-router}
      containers:
        - name: router
          image: kvbus:0.1.0
          args: [router, --bus, "tcp://kvbus-bus:7600", --host, "0.0.0.0", --port, "8090", --grace, "120", "--api-keys", "/etc/kvbus-clients/api-keys"]
          env:
            - name: KVBUS_ROUTER_TOKEN
              valueFrom:
                secretKeyRef: {name: kvbus, key: token}
            - name: KVBUS_SECRET
              valueFrom:
                secretKeyRef: {name: kvbus, key: secret}
          ports:
            - {name: http, containerPort: 8090}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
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
          volumeMounts:
            - mountPath: /etc/kvbus-clients
              name: kvbus-clients
              readOnly: true
      volumes:
        - name: kvbus-clients
          secret:
            items:
            - key: api-keys
              path: api-keys
            secretName: kvbus
