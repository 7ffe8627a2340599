{{- /* The router and the picker differ in their ports and probes, and only the router checks clients' keys. */}}
{{- range $command := list "router" "picker" }}
{{- $values := get $.Values $command }}
{{- if $values.enabled }}
{{- $name := printf "%s-%s" $.Release.Name $command }}
{{- $args := $values.args }}
{{- $volumes := $values.volumes }}
{{- $mounts := $values.volumeMounts }}
{{- if and (eq $command "router") $.Values.secret.apiKeysKey }}
{{- /* The folder is mounted, as a single file would miss later changes to the Secret. */}}
{{- $secret := dict "secretName" (include "kvbus.secretName" $) "items" (list (dict "key" $.Values.secret.apiKeysKey "path" "api-keys")) }}
{{- $volumes = prepend $volumes (dict "name" "kvbus-clients" "secret" $secret) }}
{{- $mounts = prepend $mounts (dict "name" "kvbus-clients" "mountPath" "/etc/kvbus-clients" "readOnly" true) }}
{{- $args = concat (list "--api-keys" "/etc/kvbus-clients/api-keys") $args }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {app: {{ $name }}}
  ports:
    {{- if eq $command "router" }}
    - {name: http, port: 8090}
    {{- else }}
    - {name: grpc-ext-proc, port: 9002, appProtocol: http2}
    - {name: metrics, port: 9090}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # no router is ready while no engine is, which must not block a node's drain
  selector:
    matchLabels: {app: {{ $name }}}
---
# The replicas are given only the bus. With engines, each would run a bridge of its own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: {{ $name }}}
  template:
    metadata:
      labels: {app: {{ $name }}}
      {{- with $values.podAnnotations }}
      annotations: {{ include "kvbus.asText" . }}
      {{- end }}
    spec:
      {{- include "kvbus.podFields" (dict "root" $ "values" $values) | nindent 6 }}
      automountServiceAccountToken: false
      # For preStop, 2 s of being unready, --grace, and a little to spare.
      terminationGracePeriodSeconds: {{ add $values.preStopSeconds $values.graceSeconds 5 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: {{ $name }}}
      containers:
        - name: {{ $command }}
          image: {{ $.Values.image }}
          args: [{{ $command }}, --bus, "tcp://{{ $.Release.Name }}-bus:7600", --host, "{{ ternary "::" "0.0.0.0" $.Values.ipv6 }}", --port, "{{ ternary 8090 9002 (eq $command "router") }}", --grace, "{{ $values.graceSeconds }}"
            {{- range $args }}, {{ quote . }}{{ end }}]
          env:
            {{- include "kvbus.variables" (dict "root" $ "command" $command "env" $values.env) | trim | nindent 12 }}
          {{- if eq $command "router" }}
          ports:
            - {name: http, containerPort: 8090}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          {{- else }}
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
          {{- end }}
          lifecycle:
            preStop:
              exec: {command: [sleep, "{{ $values.preStopSeconds }}"]}
          resources: {{- toYaml $values.resources | nindent 12 }}
          {{- include "kvbus.securityContext" $ | nindent 10 }}
          {{- with $mounts }}
          volumeMounts: {{- toYaml . | nindent 12 }}
          {{- end }}
      {{- with $volumes }}
      volumes: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
