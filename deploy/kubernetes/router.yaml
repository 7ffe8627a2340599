# Routers, and the one DNS name by which they find every bridge.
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
apiVersion: v1
kind: Service
metadata:
  name: kvbus-router
spec:
  selector: {app: kvbus-router}
  ports:
    - {name: http, port: 8090}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvbus-router
spec:
  replicas: 1
  selector:
    matchLabels: {app: kvbus-router}
  template:
    metadata:
      labels: {app: kvbus-router}
    spec:
      enableServiceLinks: false # they would set KVBUS_* variables
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35 # it is unready for 2 s, and then requests have 30 s to finish
      containers:
        - name: router
          image: kvbus:0.1.0
          args: [router, --bus, "tcp://kvbus-bus:7600", --host, 0.0.0.0, --port, "8090"]
          env:
            - name: KVBUS_SECRET
              valueFrom:
                secretKeyRef: {name: kvbus, key: secret}
          ports:
            - {name: http, containerPort: 8090}
          readinessProbe:
            httpGet: {path: /ready, port: http}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
