"""A rank's shard in a `state_dict`, which tells `torch.distributed.checkpoint` where in the whole tensor it lies.

That package takes plain tensors of one name for copies, and keeps only one.
"""

# PyTorch's protocols are untyped.
# ruff: noqa: ANN401

import copy
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True)
class Placement:
    """Along `dim`, the shard begins at `start` of `whole`."""

    dim: int
    start: int
    whole: int


# What PyTorch and its users do to a state on its way to a file, without changing which elements it has.
_COPIES = frozenset(
    ("bfloat16", "clone", "contiguous", "cpu", "cuda", "detach", "double", "float", "half", "pin_memory", "to",
     "type", "empty_like", "new_empty", "zeros_like")
)  # fmt: skip


class Shard:
    """Mixed into a tensor's class. To everything but a checkpoint it is the same tensor, and it is pickled as that."""

    __slots__ = ()
    placement: Placement | str
    """Or why it has none."""

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **(keywords or {}))
        source = arguments[0] if arguments else None
        copies = getattr(function, "__name__", "") in _COPIES or function == cast(Any, Tensor.data).__get__
        if isinstance(source, Shard) and copies and result is not source and isinstance(result, Tensor):
            # An asynchronous save starts its copy as a `new_empty` of no dimensions.
            is_copy = result.shape in (plain(source).shape, ())
            return as_shard(result, source.placement) if is_copy else result
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return as_shard(copy.deepcopy(plain(self), memo), self.placement)

    def size(self, *arguments: Any, **keywords: Any) -> Any:
        """The planner that loads a checkpoint has no other way to ask for the size of the whole."""
        if sys._getframe(1).f_code.co_name == "create_default_local_load_plan":
            return self._whole_size()
        return plain(self).size(*arguments, **keywords)

    def _placed(self) -> Placement:
        if isinstance(self.placement, str):
            raise NotImplementedError(f"torch.distributed.checkpoint cannot save or load {self.placement}")
        return self.placement

    def _whole_size(self) -> torch.Size:
        sizes = list(plain(self).shape)
        sizes[self._placed().dim] = self._placed().whole
        return torch.Size(sizes)

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        tensor: Any = plain(self)
        if hasattr(tensor, "__create_chunk_list__"):  # FSDP has cut the shard again.
            (chunk,) = tensor.__create_chunk_list__()
            offsets, sizes = list(chunk.offsets), chunk.sizes
        else:
            offsets, sizes = [0] * tensor.dim(), tensor.shape
        offsets[self._placed().dim] += self._placed().start
        return [ChunkStorageMetadata(torch.Size(offsets), sizes)]

    def __create_write_items__(self, name: str, _tensor: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        (chunk,) = self.__create_chunk_list__()
        properties = metadata.TensorProperties.create_from_tensor(self.__get_tensor_shard__(None))
        data = planner.TensorWriteData(chunk, properties, self._whole_size())
        item = planner.WriteItem(metadata.MetadataIndex(name, chunk.offsets), planner.WriteItemType.SHARD, None, data)
        return [item]

    def __get_tensor_shard__(self, index: object) -> Tensor:
        tensor: Any = plain(self)
        local: Tensor = tensor.__get_tensor_shard__(index) if hasattr(tensor, "__get_tensor_shard__") else tensor
        return local


@cache
def _shard_type(plain_type: Any) -> type[Any]:
    return type(f"{plain_type.__name__}Shard", (Shard, plain_type), {})


@cache
def _refuse_full_state(module: Any) -> None:
    """PyTorch gathers only its own kinds of shard, so it would give one rank's part as the whole tensor."""
    stock = module._maybe_full_or_cpu_state_dict

    def checked(state: dict[str, Any], options: Any) -> Any:
        if options.full_state_dict and any(isinstance(x, Shard) for x in tree_leaves(state)):
            raise NotImplementedError(
                "full_state_dict=True cannot gather Tileweft's shards; save with torch.distributed.checkpoint.save, "
                "and join the files with its format_utils.dcp_to_torch_save"
            )
        return stock(state, options)

    module._maybe_full_or_cpu_state_dict = checked


def plain(value: Any) -> Any:
    """If it is a shard, an ordinary tensor with the same memory."""
    if not isinstance(value, Shard):
        return value
    with torch._C.DisableTorchFunctionSubclass():
        return Tensor.detach(cast(Tensor, value))


def as_shard(tensor: Tensor, placement: Placement | str) -> Tensor:
    """A view of the tensor. With words in place of a placement, a checkpoint refuses it as what they describe."""
    if module := sys.modules.get("torch.distributed.checkpoint.state_dict"):
        _refuse_full_state(module)
    shard: Any = plain(tensor).detach()
    shard.__class__ = _shard_type(shard.__class__)
    shard.placement = placement
    result: Tensor = shard
    return result
