{{- if not .Values.secret.name }}
{{- $name := include "kvbus.secretName" . }}
{{- /* New values would change every hash and lock every client out, so an upgrade keeps those that are there. */}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  {{- range $key := list .Values.secret.key .Values.secret.tokenKey .Values.secret.apiKeysKey | compact }}
  {{ $key }}: {{ dig $key (randAlphaNum 48 | b64enc) $kept | quote }}
  {{- end }}
{{- end }}
