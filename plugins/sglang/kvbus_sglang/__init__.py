"""The kvbus plugin for SGLang (`engine`), and the cache tap (`tap`). See docs/engines/sglang.md.

The tap runs where kvbus is not installed, so nothing is imported here.
"""

TAP_LISTING = "kvbus_tap"  # the key under which each rank says where its tap listens, in /server_info
