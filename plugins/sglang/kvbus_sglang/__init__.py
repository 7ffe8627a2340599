"""The kvbus plugin for SGLang (`engine`), and the cache tap (`tap`). See docs/sglang.md.

The tap runs where kvbus is not installed, so nothing is imported here.
"""
