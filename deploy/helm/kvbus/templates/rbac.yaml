{{- $watched := include "kvbus.watched" . | fromJson }}
{{- if and .Values.bridge.enabled $watched }}
# Only the bridge talks to the API server. Routers and pickers learn of the Pods from the bus.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-bridge
{{- range $namespace, $pools := $watched }}
{{- /* Releases of one name in two namespaces may both read a third. */}}
{{- $name := list $.Release.Name "bridge" (and $namespace $.Release.Namespace) | compact | join "-" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ . }}
  {{- end }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- with $pools }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: {{ toJson . }}
    verbs: [list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferencemodelrewrites, inferenceobjectives]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ $.Release.Name }}-bridge
    {{- if $namespace }}
    namespace: {{ $.Release.Namespace }}
    {{- end }}
{{- end }}
{{- end }}
