{{- if .Values.pool.create }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ .Values.pool.name }}
spec:
  selector:
    matchLabels: {{ include "kvbus.asText" .Values.pool.matchLabels }}
  targetPorts:
    {{- range .Values.pool.targetPorts }}
    - number: {{ . }}
    {{- end }}
  endpointPickerRef:
    name: {{ .Release.Name }}-picker
    port: {number: 9002}
{{- end }}
