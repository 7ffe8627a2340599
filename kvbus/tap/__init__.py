"""What every tap has in common. A tap is the part of a plugin that runs inside the engine.

docs/reference/plugin-api.md says how to write one.

An engine's environment has no kvbus, so each plugin's package carries this folder under its own name, through a
symbolic link. The code here must therefore use relative imports, need nothing but pyzmq, and run on Python 3.10.
"""
