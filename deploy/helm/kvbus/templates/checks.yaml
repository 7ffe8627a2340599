{{- /* Values that cannot work, refused with their remedy. This makes no object. */}}
{{- $known := list "image" "imagePullSecrets" "secret" "ipv6" "busLabel" "pool" "bridge" "router" "picker" "sidecar" "global" }}
{{- range $key, $_ := .Values }}
{{- if not (has $key $known) }}{{ fail (printf "the value `%s` is unknown; use one of: %s" $key (join ", " $known)) }}{{ end }}
{{- end }}
{{- if hasKey .Values.bridge "replicas" }}
{{- fail "an engine must never have two bridges; remove bridge.replicas, and to scale, give another release other engines" }}
{{- end }}
{{- if and .Values.bridge.enabled .Values.sidecar.enabled }}
{{- fail "the sidecars' engines would have two bridges; set bridge.enabled=false" }}
{{- end }}
{{- if and .Values.bridge.enabled (not .Values.pool.name) (not .Values.bridge.workers) }}
{{- fail "the bridge has no engines; set pool.name or bridge.workers" }}
{{- end }}
{{- if and .Values.pool.create (not (and .Values.pool.name .Values.pool.matchLabels .Values.picker.enabled)) }}
{{- fail "a new InferencePool needs a name, Pods and a picker; set pool.name, pool.matchLabels and picker.enabled=true" }}
{{- end }}
