"""An HTTP/1.1 server and client. They know nothing of workers, prompts or routing.

They are our own because of what a proxy spends on a stream. A general library wakes a task for each chunk that it
reads and again for each that it writes, and on aiohttp the router used twice the CPU of its peers. Here the client
hands each chunk from the event loop's read straight to the server's socket, still in its chunked framing.

httptools does the parsing. Keep this package to what relaying needs: anything else belongs on a library's server.
"""
