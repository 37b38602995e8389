"""Keeping images within memory: each distinct frame is stored once."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tfrl.errors import ConfigError
from tfrl.memory import machine_memory
from tfrl.storage.state import Array

_MIN_FRAME_BYTES = 1024  # Below this, sharing saves too little to pay for its time and bookkeeping.
_BLOCK_BYTES = 32 << 20
_SPARE_BYTES = 256 << 20  # Left free, so that the run can still report an error or save.
FRAME_OVERHEAD = 160  # Bytes of Python bookkeeping for each stored frame.


@dataclass(frozen=True)
class FrameLayout:
    """How one image is cut into frames. A wrong guess costs memory, never correctness."""

    shape: tuple[int, ...]
    dtype: np.dtype
    count: int
    channels_last: bool

    @classmethod
    def guess(cls, shape: tuple[int, ...], dtype: np.dtype) -> "FrameLayout | None":
        """The layout for observations of this shape, or None if they are not worth sharing."""
        nbytes = math.prod(shape) * dtype.itemsize
        if len(shape) < 2 or nbytes < _MIN_FRAME_BYTES:
            return None
        channels_last = len(shape) == 3 and shape[-1] < shape[0]
        count = shape[-1] if channels_last else shape[0]
        if len(shape) == 2 or nbytes // count < _MIN_FRAME_BYTES:
            return cls(shape, dtype, 1, False)
        return cls(shape, dtype, count, channels_last)

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize // self.count

    @property
    def frames_per_step(self) -> int:
        """The new frames to expect from one step: three if the channels look like RGB."""
        return 3 if len(self.shape) == 3 and self.count % 3 == 0 else 1

    def split(self, images: np.ndarray) -> Iterator[bytes]:
        """The `B * count` frames of images [B, ...]."""
        for image in images:
            frames = image.transpose(2, 0, 1) if self.channels_last else image
            data = np.ascontiguousarray(frames).reshape(self.count, -1)
            yield from (frame.tobytes() for frame in data)

    def join(self, data: bytearray) -> np.ndarray:
        """Images [B, ...] from their frames, laid end to end."""
        flat = np.frombuffer(data, self.dtype)
        if not self.channels_last:
            return flat.reshape(-1, *self.shape)
        frames = flat.reshape(-1, self.count, *self.shape[:2])
        return np.stack([frames[:, index] for index in range(self.count)], axis=-1)


class FramePool:
    """Reference-counted frames of one size, found by their content.

    Mnih et al. (2015) rebuild a stack from neighbouring rows. Matching by content instead assumes nothing
    about the order of rows, so it also serves interleaved environments, n-step rows and Ape-X shards.
    """

    def __init__(self, frame_bytes: int) -> None:
        self._frame_bytes = frame_bytes
        self._per_block = max(1, _BLOCK_BYTES // frame_bytes)
        self._blocks: list[memoryview] = []  # Growing by blocks never copies, so memory has no peak.
        self._references: list[int] = []
        self._checksums: list[int] = []
        self._by_checksum: dict[int, int] = {}
        self._free: list[int] = []

    @property
    def nbytes(self) -> int:
        return len(self._references) * (self._frame_bytes + FRAME_OVERHEAD)

    def acquire(self, frames: Iterable[bytes]) -> list[int]:
        """Takes a reference to each frame and gives their slots; on an error, to none."""
        slots: list[int] = []
        try:
            for frame in frames:
                slots.append(self._acquire(frame, 1))
        except BaseException:
            self.release(slots)
            raise
        return slots

    def release(self, slots: Iterable[int]) -> None:
        """Drops one reference for each entry of `slots`."""
        for slot in slots:
            self._references[slot] -= 1
            if not self._references[slot]:
                self._free.append(slot)
                if self._by_checksum.get(self._checksums[slot]) == slot:
                    del self._by_checksum[self._checksums[slot]]

    def read(self, slots: np.ndarray) -> bytearray:
        """A copy of the frames in `slots`, laid end to end."""
        size = self._frame_bytes
        blocks, places = np.divmod(slots.ravel(), self._per_block)
        starts = zip(blocks.tolist(), (places * size).tolist(), strict=True)
        return bytearray().join([self._blocks[block][start : start + size] for block, start in starts])

    def blocks(self) -> list[np.ndarray]:
        """Views [frames, frame_bytes] of every slot used so far, in order."""
        views = [np.frombuffer(block, np.uint8).reshape(self._per_block, -1) for block in self._blocks]
        return [view[: len(self._references) - index * self._per_block] for index, view in enumerate(views)]

    def adopt(self, blocks: list[Array], slots: np.ndarray) -> np.ndarray:
        """Acquires `slots` of another pool's `blocks()`, and gives the matching slots here."""
        distinct, inverse, counts = np.unique(slots.ravel(), return_inverse=True, return_counts=True)
        adopted = []
        for slot, count in zip(distinct.tolist(), counts.tolist(), strict=True):
            block, place = divmod(slot, len(blocks[0]))
            adopted.append(self._acquire(blocks[block][place : place + 1].tobytes(), count))
        return np.array(adopted)[inverse].reshape(slots.shape)

    def _acquire(self, frame: bytes, references: int) -> int:
        checksum = zlib.crc32(frame)
        slot = self._by_checksum.get(checksum)
        # The checksum only names a candidate. Different frames that share one each get a slot.
        if slot is None or self._view(slot).tobytes() != frame:
            slot = self._free.pop() if self._free else self._new_slot()
            self._view(slot)[:] = frame
            self._checksums[slot] = checksum
            self._by_checksum[checksum] = slot
        self._references[slot] += references
        return slot

    def _view(self, slot: int) -> memoryview:
        block, place = divmod(slot, self._per_block)
        return self._blocks[block][place * self._frame_bytes : (place + 1) * self._frame_bytes]

    def _new_slot(self) -> int:
        slot = len(self._references)
        if slot == len(self._blocks) * self._per_block:
            size = self._per_block * self._frame_bytes
            limit, free = machine_memory()
            if size + _SPARE_BYTES > min(free, limit - self.nbytes):
                raise ConfigError(
                    f"Replay holds {self.nbytes / 1e9:.2f} GB of images and this machine has no memory for "
                    "more. Images that repeat no frames of earlier ones take more than was estimated at "
                    "the start. Lower replay_capacity, use smaller images, or free some memory."
                )
            self._blocks.append(np.empty(size, np.uint8).data)
        self._references.append(0)
        self._checksums.append(0)
        return slot
