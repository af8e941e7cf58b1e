"""How each kernel divides its work. `scripts/tune_kernels.py` times other choices."""

from typing import NamedTuple

# A program's loads that are under way wait in shared memory, of which some GPUs have 99 KiB.
STAGED_BYTES = 64 * 1024
# What the programs under way may read again and again, and still find in L2.
CACHED_BYTES = 16 * 2**20
# The tokens that a program of attention has results for. Its columns are those that it takes in at
# a time. Both divide the step, to which a length is rounded up with zeros.
ATTENTION_ROWS, ATTENTION_STEP = 64, 128


class Tile(NamedTuple):
    """A program of `warps` takes `rows` x `columns` elements at a time."""

    rows: int
    columns: int
    warps: int
    # For a kernel that loops: tiles that are loaded ahead, plus one.
    stages: int = 1
    # For attention, and a kernel that sums columns: the programs on each multiprocessor.
    resident: int = 1

    @property
    def registers(self) -> int:
        """The most that a thread may have, if that many programs are to fit."""
        return min(255, 65536 // (32 * self.warps * self.resident) // 8 * 8)


def ceil_div(amount: int, step: int) -> int:
    return -(-amount // step)


def power_of_two(size: int) -> int:
    """The smallest that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def norm_forward(width: int) -> Tile:
    columns = power_of_two(width)
    rows = max(1, 1024 // columns)
    return Tile(rows, columns, _warps(rows * columns, 16, least=4))


def norm_backward(width: int, read_bytes: int) -> Tile:
    """An element takes `read_bytes` to load."""
    columns = power_of_two(width)
    rows = max(1, 1024 // columns)
    warps = _warps(rows * columns, 4, least=4, most=16)
    # A thread may have 64 registers if it has four elements, and otherwise 128.
    resident = 2 if columns <= 2048 else 1
    room = min(STAGED_BYTES, 3 * STAGED_BYTES // resident)
    return Tile(rows, columns, warps, 1 + min(3, room // (rows * columns * read_bytes)), resident)


def elementwise(width: int) -> Tile:
    columns = _fitting(width, 2048)
    return Tile(2048 // columns, columns, 4)


def elementwise_with_sums(width: int) -> Tile:
    columns = _fitting(width, 1024)
    return Tile(1024 // columns, columns, 4, stages=3, resident=4)


def column_sums() -> Tile:
    return Tile(512, 8, 4)


def softmax(width: int) -> Tile:
    columns = max(256, min(power_of_two(width), 8192))
    return Tile(1, columns, _warps(columns, 32))


def softmax_and_gradient(width: int) -> Tile:
    """Large programs, so that the rows under way are few enough to stay in L2 between passes."""
    columns = 32768 if width > 65536 else max(256, min(power_of_two(width) // 4, 8192))
    return Tile(1, columns, _warps(columns, 8))


def rope(half: int) -> Tile:
    """Each row is one half of one head."""
    columns = power_of_two(half)
    return Tile(max(1, 512 // columns), columns, 4)


def normed_rope(half: int) -> Tile:
    """Each row is one token's half of a head."""
    columns = power_of_two(half)
    return Tile(max(1, 512 // columns), columns, 2)


def attention_forward() -> Tile:
    return Tile(ATTENTION_ROWS, 128, 4, stages=2, resident=3)


def attention_queries() -> Tile:
    return Tile(ATTENTION_ROWS, 64, 4, stages=2, resident=4)


def attention_keys() -> Tile:
    return Tile(ATTENTION_ROWS, 64, 4, stages=3, resident=3)


def heads_together(heads: int, programs: int, streamed_bytes: int, at_once: int) -> int:
    """How many heads start their programs together, longest first. The next two are of one head.

    What few heads read stays in the cache. But if a group does not fill the GPU twice over, the
    longest programs of the last one end long after the rest.
    """
    least = max(CACHED_BYTES // streamed_bytes, ceil_div(2 * at_once, programs))
    return ceil_div(heads, max(1, heads // least))


def quantise(elements: int) -> Tile:
    """Each row is the `elements` that share a scale."""
    rows = max(1, 4096 // elements)
    return Tile(rows, elements, _warps(rows * elements, 32, least=4))


def with_largest(width: int) -> Tile:
    """Large, since every program ends in an atomic on one address."""
    columns = _fitting(width, 2048)
    return Tile(4096 // columns, columns, 8)


def transposing() -> Tile:
    """Both layouts are written in whole cache lines."""
    return Tile(128, 128, 8)


def optimizer() -> Tile:
    return Tile(1, 2048, 8)


def _warps(elements: int, each_thread: int, least: int = 1, most: int = 32) -> int:
    return max(least, min(most, elements // (32 * each_thread)))


def _fitting(width: int, most: int) -> int:
    """Columns of which at most a sixteenth fall beyond the end of a row, or else 128."""
    columns = min(most, power_of_two(width))
    while columns > 128 and -width % columns > width // 16:
        columns //= 2
    return columns
