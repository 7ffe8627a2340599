{{- /* Values that cannot work, refused with their remedy. This makes no object. */}}
{{- $known := list "image" "imagePullSecrets" "secret" "networkPolicy" "ipv6" "busLabel" "pool" "bridge" "router" "picker" "sidecar" "global" }}
{{- range $key, $_ := .Values }}
{{- if not (has $key $known) }}{{ fail (printf "the value `%s` is unknown; use one of: %s" $key (join ", " $known)) }}{{ end }}
{{- end }}
{{- if hasKey .Values.bridge "replicas" }}
{{- fail "an engine must never have two bridges; remove bridge.replicas, and to scale, give another release other engines" }}
{{- end }}
{{- $lists := list "args" "env" "volumes" "volumeMounts" "tolerations" }}
{{- $common := concat (list "enabled" "resources" "podAnnotations" "nodeSelector") $lists }}
{{- $frontEnd := concat (list "replicas" "preStopSeconds" "graceSeconds") $common }}
{{- $parts := dict "router" $frontEnd "picker" $frontEnd "secret" (list "name" "key" "tokenKey" "apiKeysKey") }}
{{- $_ := set $parts "bridge" (concat (list "workers" "settings" "storage" "storageClassName") $common) }}
{{- $_ := set $parts "pool" (list "name" "engine" "settings" "create" "matchLabels" "targetPorts") }}
{{- $_ := set $parts "networkPolicy" (list "enabled" "eventPorts" "enginePods" "enginesIsolated" "gatewayNamespace" "gatewayPeers") }}
{{- range $part, $keys := $parts }}
{{- range $key, $value := get $.Values $part }}
{{- if not (has $key $keys) }}
{{- fail (printf "the value `%s.%s` is unknown; use one of: %s" $part $key (join ", " $keys)) }}
{{- end }}
{{- if and (has $key (list "preStopSeconds" "graceSeconds")) (not (regexMatch "^[0-9]+$" (toString $value))) }}
{{- fail (printf "`%s.%s` is not a whole number of seconds; write it like 120" $part $key) }}
{{- end }}
{{- if and (eq $key "graceSeconds") (eq (int $value) 0) }}
{{- fail (printf "`%s.graceSeconds` is 0; give the seconds that your longest response takes" $part) }}
{{- end }}
{{- end }}
{{- end }}
{{- if not .Values.secret.tokenKey }}
{{- fail "`secret.tokenKey` is empty; name the key of the Secret that holds the routers' token" }}
{{- end }}
{{- if not (kindIs "string" .Values.image) }}
{{- fail "`image` has no keys of its own; give the whole name, as in image=registry.example/kvbus:0.1.0" }}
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
{{- if and .Values.bridge.enabled .Values.networkPolicy.enabled (not .Values.networkPolicy.enginePods) }}
{{- range include "kvbus.workers" . | fromJsonArray }}
{{- if not (include "kvbus.enginePods" (dict "root" $ "table" . "namespace" (.namespace | default $.Release.Namespace)) | fromJson).selector }}
{{- fail (printf "the Pods of %s were not found, so their event ports would stay open; set networkPolicy.enginePods to their selector, as in app=llama, or to none if you close those ports yourself" (.pool | default .url | default "a worker")) }}
{{- end }}
{{- end }}
{{- end }}
