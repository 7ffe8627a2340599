{{- /* Values that fit the schema and cannot work, refused with their remedy. This makes no object. */}}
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
{{- with (.Values.networkPolicy).eventPorts }}
{{- if gt (int .first) (int .last) }}
{{- fail "networkPolicy.eventPorts has no port, as its `first` is above its `last`; set both" }}
{{- end }}
{{- end }}
{{- if and .Values.bridge.enabled .Values.networkPolicy.enabled (not .Values.networkPolicy.enginePods) }}
{{- range include "kvbus.workers" . | fromJsonArray }}
{{- if not (include "kvbus.enginePods" (dict "root" $ "table" . "namespace" (.namespace | default $.Release.Namespace)) | fromJson).selector }}
{{- fail (printf "the Pods of %s were not found, so their event ports would stay open; set networkPolicy.enginePods to their selector, as in app=llama, or to none if you close those ports yourself" (.pool | default .url | default "a worker")) }}
{{- end }}
{{- end }}
{{- end }}
