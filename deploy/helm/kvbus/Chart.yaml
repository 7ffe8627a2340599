apiVersion: v2
name: kvbus
description: A KV-cache event bridge for LLM engines, with a router or an endpoint picker that follows it
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
