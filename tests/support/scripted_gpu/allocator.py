"""A caching allocator: what is freed stays reserved, until a request finds no room."""

SEGMENT = 2 * 2**20


class CachingAllocator:
    def __init__(self, capacity, on_reserved):
        self._capacity, self._on_reserved = capacity, on_reserved
        self._cached = []
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = self.retries = 0

    def allocate(self, size):
        """Returns the block, for `free`. It is the smallest cached one that is large enough, or else a new one."""
        if fitting := [block for block in self._cached if block >= size]:
            self._cached.remove(block := min(fitting))
        else:
            self._reserve(block := -(-size // SEGMENT) * SEGMENT)
        self.allocated += size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block, size

    def free(self, allocation):
        block, size = allocation
        self._cached.append(block)
        self.allocated -= size

    def empty_cache(self):
        self.reserved -= sum(self._cached)
        self._cached.clear()
        self._on_reserved(self.reserved)

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def stats(self):
        return {
            "allocated_bytes": {"all": {"current": self.allocated, "peak": self.peak_allocated}},
            "reserved_bytes": {"all": {"current": self.reserved, "peak": self.peak_reserved}},
            "num_alloc_retries": self.retries,
        }

    def _reserve(self, size):
        if self.reserved + size > self._capacity:
            self.retries += 1
            self.empty_cache()
        if self.reserved + size > self._capacity:
            raise RuntimeError(self._out_of_memory(size))
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self._on_reserved(self.reserved)

    def _out_of_memory(self, size):
        """In the form of torch's own message."""
        amounts = (size, self._capacity, self._capacity - self.reserved, self.allocated, self.reserved - self.allocated)
        return (
            "CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of {} of which {} is free. Of the "
            "allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch but unallocated."
        ).format(*(f"{n / 2**30:.2f} GiB" if n > 2**30 else f"{n / 2**20:.2f} MiB" for n in amounts))
