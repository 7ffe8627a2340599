{{- /* Helm renders the templates in reverse order, so this check has to be in the last. */}}
{{- if not .Values.networkPolicy }}
{{- fail "--reuse-values leaves out this chart's new defaults; use --reset-then-reuse-values" }}
{{- end }}
{{- if .Values.sidecar.enabled }}
{{- $values := .Values.sidecar }}
{{- $everywhere := include "kvbus.everywhere" . }}
# The bridge reads only its own Pod's engine, so no upgrade can give an engine two bridges.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $values.engine }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels: {app: {{ $values.engine }}}
  template:
    metadata:
      labels: {app: {{ $values.engine }}, {{ include "kvbus.busLabel" . }}}
    spec:
      {{- include "kvbus.podFields" (dict "root" . "values" $values) | nindent 6 }}
      initContainers:
        - name: bridge
          restartPolicy: Always # a sidecar: it starts before the engine, and stops after it
          image: {{ .Values.image }}
          command: [sh, -c, 'printenv CONFIG > kvbus.toml && exec kvbus "$@"', sh]
          args: [bridge, --config, kvbus.toml, --metrics, "{{ $everywhere }}:7610", --log-format, json]
          env:
            {{- include "kvbus.variables" (dict "root" . "command" "bridge") | trim | nindent 12 }}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: CONFIG
              value: |
                bus = "tcp://{{ $everywhere }}:7600"
                checkpoint = "state"

                [[worker]]
                engine = "{{ $values.engine }}"
                url = "http://{{ ternary "[::1]" "127.0.0.1" .Values.ipv6 }}:{{ $values.port }}"
                advertise_url = "http://{{ ternary "[$(POD_IP)]" "$(POD_IP)" .Values.ipv6 }}:{{ $values.port }}"
          ports:
            - {name: metrics, containerPort: 7610}
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          resources: {{- toYaml $values.resources | nindent 12 }}
          {{- include "kvbus.securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/kvbus}
      containers: {{- toYaml (list $values.container) | nindent 8 }}
      volumes:
        - name: state
          emptyDir: {}
{{- end }}
