"""An all-gather of bytes through the store of a `torch.distributed` group, whatever its back end."""

import os
import time

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore


class StoreMeeting:
    """Serves the making of one world. Unlike a collective, it can say who is missing, and leaves the group usable."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        # The store may outlive a job that torchrun starts again.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = PrefixStore(f"tileweft/{restarts}", group.get_group_store())
        self._rank = group.rank()
        self._size = group.size()
        self._timeout = timeout
        # Counted in the store, since a rank may have missed an attempt.
        self._attempt = self._store.compare_set("attempt", "", "0").decode()
        self._round = 0

    def __call__(self, mine: bytes) -> list[bytes]:
        self._round += 1
        keys = [f"{self._attempt}/{self._round}/{rank}" for rank in range(self._size)]
        clash = f"{self._attempt}/clash"
        began = time.monotonic()
        try:
            # Each process's first bytes hold a random number, so a second claim to a rank differs from the first.
            if self._store.compare_set(keys[self._rank], "", mine) != mine:  # type: ignore[arg-type]
                self._store.set(clash, str(self._rank))
            while not self._store.check(keys) and not self._store.check([clash]):
                waited = time.monotonic() - began
                missing = [f"rank {rank}" for rank, key in enumerate(keys) if not self._store.check([key])]
                if missing and waited > self._timeout:
                    names = " and ".join(missing)
                    raise RuntimeError(f"World: rank {self._rank} waited {self._timeout:g} s for {names} to join")
                time.sleep(min(waited / 10, 0.05))
        finally:
            self._store.compare_set("attempt", self._attempt, str(int(self._attempt) + 1))
        if self._store.check([clash]):
            raise RuntimeError(
                f"World: two processes are rank {self._store.get(clash).decode()}, so another job uses this one's "
                "store or has left a rank behind; end it, or give each job its own MASTER_PORT"
            )
        return [self._store.get(key) for key in keys]
