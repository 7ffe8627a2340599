{{- if .Values.bridge.enabled }}
{{- $values := .Values.bridge }}
{{- $name := printf "%s-bridge" .Release.Name }}
{{- $everywhere := include "kvbus.everywhere" . }}
{{- $settings := merge (dict) $values.settings (dict "bus" (printf "tcp://%s:7600" $everywhere) "checkpoint" "state") }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  kvbus.toml: |
    {{- include "kvbus.tomlKeys" $settings | trim | nindent 4 }}
    {{- range include "kvbus.workers" . | fromJsonArray }}

    [[worker]]
    {{- include "kvbus.tomlKeys" . | trim | nindent 4 }}
    {{- end }}
---
# An engine must have one bridge. A StatefulSet starts a Pod only once the old one is known to be gone, in an update
# too. A Deployment does not wait after an eviction or the loss of a node, even with the Recreate strategy.
# There is no disruption budget, as it could only block a node's drain. Routers go by load while the bridge is away.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  replicas: 1 # never more; to scale, give another StatefulSet other engines
  serviceName: {{ .Release.Name }}-bus
  selector:
    matchLabels: {app: {{ $name }}}
  template:
    metadata:
      labels: {app: {{ $name }}, {{ include "kvbus.busLabel" . }}}
      annotations:
        # The bridge reloads its [[worker]] tables, but needs a restart for the other settings.
        kvbus/settings: {{ toJson $settings | sha256sum | trunc 16 | quote }}
        {{- with $values.podAnnotations }}{{ include "kvbus.asText" . | fromJson | toYaml | nindent 8 }}{{ end }}
    spec:
      {{- include "kvbus.podFields" (dict "root" . "values" $values) | nindent 6 }}
      {{- if include "kvbus.watched" . | fromJson }}
      serviceAccountName: {{ $name }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: bridge
          image: {{ .Values.image }}
          args: [bridge, --config, /etc/kvbus/kvbus.toml, --metrics, "{{ $everywhere }}:7610", --log-format, json
            {{- range $values.args }}, {{ quote . }}{{ end }}]
          env:
            {{- include "kvbus.variables" (dict "root" . "command" "bridge" "env" $values.env) | trim | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 7610}
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          resources: {{- toYaml $values.resources | nindent 12 }}
          {{- include "kvbus.securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/kvbus, readOnly: true}
            - {name: state, mountPath: /var/lib/kvbus}
            {{- with $values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        {{- with $values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
  {{- if not $values.storage }}
        - name: state
          emptyDir: {}
  {{- else }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storageClassName }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ $values.storage }}}
  {{- end }}
{{- end }}
