"""Tell a sampler or an iterable which epoch begins."""

from typing import Any


class EpochTeller:
    """Calls `set_epoch` on an object that has it, unless the user's loop does."""

    def __init__(self, listener: Any) -> None:
        self._listener, self._told = listener, 0
        self.is_heard = hasattr(listener, "set_epoch")

    def tell(self, epoch: int) -> None:
        if self.is_heard:
            if getattr(self._listener, "epoch", self._told) == self._told:
                self._listener.set_epoch(epoch)
            self._told = getattr(self._listener, "epoch", epoch)
