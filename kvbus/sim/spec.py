"""The size and speed of a simulated engine. Each struct is also a table of `kvbus replay`'s TOML file."""

from typing import Annotated

from msgspec import Meta, Struct

from kvbus.selection.terms import Amount

Count = Annotated[int, Meta(ge=1, le=10**12)]
Workers = Annotated[int, Meta(ge=1, le=1024)]
Size = Annotated[float, Meta(ge=0.001, le=1e12)]


class EngineSpec(Struct, frozen=True):
    """`[engine]`: each engine's ranks, and each rank's cache and batch limits.

    Attributes:
        block_size: The tokens in a block.
        blocks: The blocks in each rank's cache.
        max_sequences: The most requests that a rank runs at once.
        batch_tokens: The most tokens in one forward pass.
        ranks: The data-parallel ranks in each engine.
        addressable: Whether a router can choose the rank. If not, an engine deals requests to its ranks in
            turn.
        gpus: The GPUs of each rank, for the count of GPU hours.
    """

    block_size: Count = 64
    blocks: Count = 16_384
    max_sequences: Count = 256
    batch_tokens: Count = 8192
    ranks: Workers = 1
    addressable: bool = True
    gpus: Size = 1.0


class Timing(Struct, frozen=True):
    """`[timing]`: a forward pass takes its prefill time plus its decode time.

    The defaults follow Dynamo's mock engine.

    Attributes:
        prefill_ms: The fixed time of a pass that prefills any tokens.
        prefill_token_ms: The time for each token that it prefills.
        prefill_square_ms: The time for the square of that number.
        prefill_context_ms: The time for each prefilled token, multiplied by the tokens cached before its
            chunk.
        decode_ms: The fixed time of a pass that decodes any sequences.
        decode_sequence_ms: The time for each of those sequences.
        decode_context_ms: The time for each token in them.
    """

    prefill_ms: Amount = 16.5
    prefill_token_ms: Amount = 0.0152
    prefill_square_ms: Amount = 4.2e-7
    prefill_context_ms: Amount = 0.0
    decode_ms: Size = 5.74
    decode_sequence_ms: Amount = 0.0
    decode_context_ms: Amount = 5.15e-5

    def prefill(self, tokens: int, attended: int) -> float:
        """Return the milliseconds that one pass spends on prefilling this many tokens.

        `attended` is the sum, over those tokens, of the tokens that were computed before their chunk.
        """
        if not tokens:
            return 0.0
        per_token = self.prefill_token_ms + self.prefill_square_ms * tokens
        return self.prefill_ms + per_token * tokens + self.prefill_context_ms * attended

    def decode(self, sequences: int, context: int, passes: int) -> float:
        """Return the milliseconds that this many passes in a row spend on decoding.

        `context` is the total length of the sequences at the first pass. Each pass adds a token to each.
        """
        if not sequences:
            return 0.0
        read = passes * context + sequences * (passes * (passes - 1) // 2)
        return passes * (self.decode_ms + self.decode_sequence_ms * sequences) + self.decode_context_ms * read
