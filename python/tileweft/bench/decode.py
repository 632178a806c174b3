"""One query over a contiguous cache, ours beside cuDNN's and FlashAttention-3, or on the CPU PyTorch's."""

from collections.abc import Sequence

import tileweft
from tileweft.bench.attention import trial_of
from tileweft.bench.suite import Columns
from tileweft.bench.trial import Setting, Trial

COLUMNS = Columns(("batch", "heads_q", "heads_kv", "seq_kv", "dim"))


def trial(sizes: Sequence[int], setting: Setting) -> Trial:
    batch, heads_q, heads_kv, seq_kv, dim = sizes
    return trial_of(tileweft.decode, (batch, heads_q, heads_kv, 1, seq_kv, dim, dim, 0), setting)
