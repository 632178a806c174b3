"""One forward pass over packed requests, which reads and writes the manager's cache in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tileweft._ops.decode import append_to_cache, decode
from tileweft.transformers._batching.layers import NO_MASK, Layer
from tileweft.transformers._mask import Mask


class _Pages(NamedTuple):
    """One layer's part of transformers' cache."""

    keys: Tensor
    """[pages, page size, heads, head size]"""
    values: Tensor
    spare: int
    """A page that no request is given."""
    spacing: int = 1
    """A block table holds each page's number times this."""


def _pages(cache: Any, layer: int) -> _Pages:  # noqa: ANN401
    if hasattr(cache, "key_cache"):  # transformers 5.17 has two tensors for each layer.
        k, v = (x[layer].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
        return _Pages(k, v, cache.write_trash_index // cache.block_size)
    # Later, one tensor holds blocks, each with a page of keys and a page of values for every layer.
    allocator = cache.layer_to_allocator[layer]
    spacing = allocator.block_physical_stride // allocator.tokens_per_page
    k, v = (x[::spacing] for x in allocator.get_cache_for_block_table(layer))
    return _Pages(k, v, allocator.write_trash_index // allocator.block_physical_stride, spacing)


class Step:
    """What all layers of one pass share. Nothing in it reads the device's memory on the host."""

    def __init__(self, layers: Sequence[Layer], batch: dict[str, Any]) -> None:
        self.layers, self.cache = enumerate(layers), batch["cache"]
        self.starts, key_starts = batch["cu_seq_lens_q"], batch["cu_seq_lens_k"]
        self.lengths = (key_starts["full_attention"] if isinstance(key_starts, dict) else key_starts).diff()
        keys, _, spare, spacing = _pages(self.cache, 0)
        sequences, page_size = len(self.lengths), keys.shape[1]
        if batch["block_table"] is None:  # transformers is only measuring the memory of a step.
            self.table = self.starts.new_full((sequences, batch["max_length_k"]["full_attention"]), spare)
        else:
            self.table = batch["block_table"][0] // spacing

        # For the append, each token is a sequence of one page. Tokens after the last sequence are padding.
        positions = batch["position_ids"][0]
        tokens = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
        owners = torch.bucketize(tokens, self.starts[1:], right=True)
        pages = self.table[owners.clamp(max=sequences - 1), positions // page_size]
        self.token_pages = pages.masked_fill(owners == sequences, spare)[:, None]
        self.token_rows = positions % page_size

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **scores: Any) -> Tensor:  # noqa: ANN401
        """Runs the next layer. Takes and gives [1, tokens, heads, head size]."""
        index, layer = next(self.layers)
        keys, values, *_ = _pages(self.cache, index)
        keys, values = keys[:, :, : layer.heads, : k.shape[3]], values[:, :, : layer.heads, : v.shape[3]]
        append_to_cache(
            k.transpose(0, 1), v.transpose(0, 1), self.token_rows, keys, values, block_table=self.token_pages
        )
        lists = {"block_table": self.table, "cu_seqlens_q": self.starts}
        o: Tensor = decode(q[0], keys, values, self.lengths, causal=True, window=layer.window, **lists, **scores)
        return o[None]


class PagedModel:
    """A model as the manager sees it. The model itself is not changed.

    Its config makes transformers build a cache with block tables, and no masks. So it calls every layer full attention:
    a sliding layer would get a ring of keys, where a chunk of a prompt overwrites keys that the chunk must still read.
    """

    def __init__(self, model: Any, layers: Sequence[Layer]) -> None:  # noqa: ANN401
        text, config = model.config.get_text_config(), PreTrainedConfig()
        kept = ("vocab_size", "hidden_size", "num_attention_heads", "max_position_embeddings", "eos_token_id")
        config.update({name: getattr(text, name, None) for name in kept})
        config.num_hidden_layers = len(layers)
        config.num_key_value_heads = max(layer.heads for layer in layers)
        config.head_dim = max(layer.head_size for layer in layers)
        config._attn_implementation = "like_flash_attention"
        vars(self).update(whole=model, layers=layers, config=config)

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        return getattr(self.whole, name)

    def __setattr__(self, name: str, value: object) -> None:
        """A persistent manager stores itself on the model."""
        setattr(self.whole, name, value)

    def eval(self) -> "PagedModel":
        return self

    def __call__(self, **batch: Any) -> object:  # noqa: ANN401
        if "cu_seq_lens_q" not in batch:  # transformers asks for the shapes of the keys.
            shape = (1, self.config.num_key_value_heads, 0, self.config.head_dim)
            keys = torch.empty(shape, dtype=self.whole.dtype, device=self.whole.device)
            return [batch["cache"].update(keys, keys, index, {}) for index in range(len(self.layers))]
        inputs = {name: batch[name] for name in ("input_ids", "position_ids", "logits_to_keep") if name in batch}
        return self.whole(**inputs, attention_mask=NO_MASK, use_cache=False, batch_step=Step(self.layers, batch))
