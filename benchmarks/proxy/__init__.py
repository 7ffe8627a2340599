"""What `kvbus router`, vllm-router and smg cost as proxies, under one load in one run: make bench-proxy"""
