"""Checks the prompt in a query, which is given either as token ids or as canonical hashes."""

from kvbus.base.hashing import Media
from kvbus.consumer.prompts import HashPrompt, TokenPrompt
from kvbus.http.errors import InvalidRequest, UnreadableRequest
from kvbus.router.api.shapes import Query
from kvbus.router.tenant_names import Tenants
from kvbus.upstream.request_body import check_scope

FOREIGN_HASHES = (
    "Dynamo's block hashes cannot be matched, as kvbus hashes each whole prefix together with its model. "
    "Send `token_ids` to /query, or canonical `hashes` with their `block_size`"
)


def prompt_of(query: Query, tenants: Tenants) -> TokenPrompt | HashPrompt:
    model = query.model_name or query.model
    if query.block_hashes is not None:
        raise UnreadableRequest(FOREIGN_HASHES)
    if not model:
        raise InvalidRequest("`model` is missing; give it, or `model_name`")
    check_scope(model, query.lora_name, query.cache_salt)
    if query.hashes is None and query.token_ids is not None:
        if len({item.offset for item in query.media}) < len(query.media):
            raise InvalidRequest("two items of `media` have one `offset`; give each its own position")
        media = [Media(item.id, item.offset) for item in query.media]
        salt = (
            query.cache_salt if query.tenant is None else tenants.named(query.tenant).salt(query.cache_salt)
        )
        return TokenPrompt(query.token_ids, model, query.lora_name, salt, media)
    if query.hashes is None or query.token_ids is not None:
        raise InvalidRequest("give either `token_ids` or `hashes`")
    if query.cache_salt or query.media:
        raise InvalidRequest(
            "`cache_salt` and `media` are part of `hashes`; hash with them, and leave them out"
        )
    if query.tenant is not None:
        raise InvalidRequest(
            "`tenant` needs `token_ids`, as `hashes` already hold a salt; give those instead"
        )
    if not query.block_size:
        raise InvalidRequest("`block_size` is missing; give the number of tokens between `hashes`")
    hashes = [int(each, 16) if isinstance(each, str) else each for each in query.hashes]
    length = len(hashes) * query.block_size if query.length is None else query.length
    if length // query.block_size != len(hashes) or length >= 2**32:
        raise InvalidRequest("`length` does not fit `hashes`; give one hash for each whole block")
    if max(hashes, default=0) >= 2**64:
        raise InvalidRequest("`hashes` has a number of over 64 bits; give canonical hashes")
    return HashPrompt(hashes, model, query.block_size, length)
