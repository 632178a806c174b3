"""What transformers would hold as a matrix of queries by keys, in the terms that the kernels take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function
from transformers.utils.import_utils import is_tracing

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# The most queries that always run on the decode kernel.
MOST_DECODED = 16

OTHER_PATTERN = (
    'attn_implementation="tileweft" takes causal, full and sliding-window attention with padding, but this mask has '
    "another pattern, such as packed sequences, chunks or blocks"
)


class Mask(NamedTuple):
    """It is made once for each forward pass, and the layers share it."""

    causal: bool
    window: tuple[int, int]
    keys: int | None = None
    """How many keys there are, if the host knows, and a static cache has room for more."""
    lengths: Tensor | None = None
    """[B]: how many each sequence has, without its padding."""
    places: Tensor | None = None
    """[B, keys]: where those keys are, in order, if there may be padding."""
    query_order: Tensor | None = None
    """[B, queries]: the padding first, so that the last query is at the last key."""
    is_refused: bool = False
    """It is an error only if a layer gets it, since some models make masks that none uses."""
    is_lasting: bool = False
    """Whether `causal` and `window` also hold for the tokens that will follow, as they do not for chunks."""
    arguments: dict[str, Any] | None = None
    """From these, transformers' own mask functions can make the matrix."""

    @property
    def ndim(self) -> int:
        """By this, transformers tells a finished mask from a list of padding."""
        return 4

    def __getitem__(self, index: Any) -> Any:  # noqa: ANN401
        """Gemma 4 drops the queries whose logits nobody wants, and takes `mask[:, :, -count:, :]` for the rest."""
        if not isinstance(index, tuple):
            return tuple.__getitem__(self, index)
        whole, arguments = slice(None), self.arguments
        if arguments is None or index != (whole, whole, slice(index[2].start, None), whole):
            raise NotImplementedError(OTHER_PATTERN)
        dropped = index[2].indices(arguments["q_length"])[0]
        if dropped == 0:
            return self
        kept = arguments["q_length"] - dropped
        changes = {"q_length": kept, "q_offset": arguments["q_offset"] + dropped, "allow_is_causal_skip": False}
        is_refused = self.is_refused or (kept > 1 and self.query_order is not None)
        return self._replace(query_order=None, is_refused=is_refused, arguments=arguments | changes)


def _window(size: int | None, causal: bool) -> tuple[int, int]:
    """In transformers, a causal window counts the query's own key, and any other does not."""
    if size is None:
        return -1, -1
    return (size - 1, 0) if causal else (size, size)


def _has_pattern(function: MaskFunction, mask: Mask, batch: int, queries: Tensor, first_key: int) -> bool:
    """Tries the keys on both sides of each edge of what every query should see."""
    left, right = mask.window
    at = queries.view(1, -1, 1)
    lowest = torch.full_like(at, first_key) if left < 0 else (at - left).clamp(min=first_key)
    highest = at if mask.causal else queries[-1].expand_as(at) if right < 0 else (at + right).minimum(queries[-1])
    keys = torch.cat((lowest - 1, lowest, highest, highest + 1), -1).clamp(min=first_key).minimum(queries[-1])
    sequences = torch.arange(batch, device=at.device).view(-1, 1, 1)
    agrees = (function(sequences, at.new_zeros(()), at, keys) == ((lowest <= keys) & (keys <= highest))).all()
    if is_tracing(agrees):
        torch._assert_async(agrees, OTHER_PATTERN)
        return True
    return bool(agrees)


def _padded(mask: Mask, is_token: Tensor, queries: int, keys: int, first_key: int, end: int | Tensor) -> Mask:
    """`is_token` starts at the sequence's start, and may be shorter or longer than the cache."""
    missing = max(first_key + keys - is_token.shape[1], 0)
    is_key = torch.nn.functional.pad(is_token, (0, missing))[:, first_key : first_key + keys]
    is_key = is_key & (torch.arange(keys, device=is_key.device) < end)
    places = (~is_key).to(torch.uint8).argsort(dim=1, stable=True).int()
    order = None
    if queries > 1 and (mask.causal or mask.window[0] >= 0):
        own = torch.arange(queries, device=is_key.device) + (end - queries)
        order = is_key[:, own].to(torch.uint8).argsort(dim=1, stable=True)
    return mask._replace(lengths=is_key.sum(1, dtype=torch.int32), places=places, query_order=order)


def _is_capturing(device: torch.device | str) -> bool:
    """A compiler's own graphs do not count, since it checks what they assume before each replay."""
    is_eager_on_gpu = not torch.compiler.is_compiling() and torch.device(device).type == "cuda"
    return is_eager_on_gpu and torch.cuda.is_current_stream_capturing()


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,  # noqa: ANN401
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **options: Any,  # noqa: ANN401
) -> Mask:
    """The mask function of transformers' interface. Under a compiler or a capture, it reads nothing from the device."""
    if isinstance(attention_mask, Mask):  # With a static cache, `generate` makes it before the model would.
        return attention_mask
    if _is_capturing(device) and isinstance(q_offset, int) and q_offset > 0:
        raise NotImplementedError(
            "this cache counts its tokens on the host, so a CUDA graph would repeat one position for ever; capture a "
            "model without sliding windows on a StaticCache, or use generate"
        )
    causal = mask_function is not bidirectional_mask_function and "allow_is_bidirectional_skip" not in options
    # Any other size is that of chunks, which have no effect until the first is full.
    size = local_size if local_size == getattr(options.get("config"), "sliding_window", None) else None
    is_plain = mask_function is causal_mask_function or mask_function is bidirectional_mask_function
    # A static cache counts in place, so its offset will have moved on when a layer makes the matrix.
    first_query = q_offset.clone() if isinstance(q_offset, Tensor) else q_offset
    arguments = dict(
        options, batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=first_query,
        kv_offset=kv_offset, mask_function=mask_function, attention_mask=attention_mask, local_size=local_size,
        use_vmap=use_vmap, device=device,
    )  # fmt: skip
    mask = Mask(causal, _window(size, causal), is_lasting=is_plain or size is not None, arguments=arguments)
    is_refused = use_vmap or local_size == 0
    if not (is_refused or is_plain or (q_length == 1 and size is not None)):
        queries = torch.arange(q_length, device=device) + q_offset
        is_refused = not _has_pattern(mask_function, mask, batch_size, queries, kv_offset)
    if is_refused:
        return mask._replace(is_refused=True)
    if q_length == kv_length == 1 and causal:  # If the only token is padding, its result means nothing.
        return mask

    # Queries whose position does not matter may be another sequence's, and see every key that is not padding.
    has_position = causal or size is not None
    end = q_offset + q_length - kv_offset if has_position else kv_length
    # A batch that may be compiled keeps one form, whether or not it has padding.
    is_compiled = causal and batch_size > 1 and not options.get("allow_is_causal_skip", True)
    if attention_mask is not None and (
        is_compiled
        or is_tracing(attention_mask)
        or (not has_position and attention_mask.shape[1] < kv_offset + kv_length)
        or not attention_mask.all()
    ):
        return _padded(mask, attention_mask, q_length, kv_length, kv_offset, end)
    if isinstance(end, Tensor) and q_length > MOST_DECODED and not is_tracing(end):
        end = int(end)  # Worth a wait: the host can then choose one kernel.
    if isinstance(end, Tensor):
        return mask._replace(lengths=end.int().repeat(batch_size))
    if end == kv_length:
        return mask
    if q_length > MOST_DECODED:
        return mask._replace(keys=end)
    return mask._replace(lengths=torch.full((batch_size,), end, dtype=torch.int32, device=device))
