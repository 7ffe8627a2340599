{{- if not .Values.secret.name }}
{{- $name := printf "%s-hash" .Release.Name }}
{{- /* Another secret would change every hash, so an upgrade keeps the one that is there. */}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" .Values.secret.key "" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  {{ .Values.secret.key }}: {{ $kept | default (randAlphaNum 48 | b64enc) }}
{{- end }}
