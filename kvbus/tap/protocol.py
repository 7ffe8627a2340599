"""What a tap and its reader say to each other.

The tap has a ROUTER socket, and the reader a DEALER. A reader's message is a kind and an argument. A tap's message
is a kind, a number of 8 bytes in big-endian order, and a payload.

1. A reader sends SUBSCRIBE, with the `identity` from the listing.
2. The tap sends SNAPSHOT messages, and then EVENTS. The events that happen during the snapshot wait for it, so none is
   missed or counted twice. Then comes CURRENT.
3. The reader sends ACKNOWLEDGE and its count at least every few seconds. The tap stays within a window of that count.
4. The tap sends DROPPED to a reader that is too far behind, has been silent for too long, or is one too many.
"""

VERSION = 1
LISTING_PATH = "/kvbus/tap"  # on the engine's HTTP server

# From the reader. The argument of the first two is the tap's identity, as the listing gives it.
HELLO = b"hello"  # the tap answers with the same kind, after whatever it has ready for this connection
SUBSCRIBE = b"subscribe"
ACKNOWLEDGE = b"acknowledge"  # the argument is how many numbered messages the reader has handled

# From the tap. The first two are numbered together, from 0. The others carry the next number, and no payload.
SNAPSHOT = b"snapshot"
EVENTS = b"events"
CURRENT = (
    b"current"  # the snapshot is whole, and all that happened meanwhile has been sent; also the heartbeat
)
BUSY = b"busy"  # the heartbeat until then
DROPPED = b"dropped"  # the tap does not serve this connection, or no longer does

# In seconds.
HEARTBEAT = 0.5
LONGEST_SILENCE = 10.0  # after which either side gives the other up

# The most that a tap sends ahead of the acknowledgements.
WINDOW_MESSAGES = 1024
WINDOW_BYTES = 4 << 20
