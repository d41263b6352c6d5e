"""numba intrinsics for the register tiles of a matrix product.

LLVM's vectorizer does not keep a tile of accumulators in registers, so these emit vector types
directly. LLVM lowers them to the target's instructions: AVX-512, AVX2 or NEON.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_, _CPU_NAME, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = set(_FEATURE_LIST.split(","))
LANE_COUNT = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
# The accumulators of a tile, two vectors per row, must leave 3 of AVX2's 16 registers free.
TILE_ROWS = 6 if LANE_COUNT == 8 else 8
# Intel's VDPBF16PS is no faster than two float32 FMAs.
HAS_FAST_BFLOAT16 = "+avx512bf16" in _FEATURES and _CPU_NAME.startswith("znver")


class _BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_PAIRS = ir.VectorType(_BFloatType(), 2 * LANE_COUNT)

type Kernel = Callable[..., None]


class _VectorBuilder:
    """Emits vector operations on float32 arrays, which are indexed by flat offsets."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(argument_type)(context, builder, value).data
            if isinstance(argument_type, types.Array)
            else value
            if isinstance(argument_type, types.Float)
            else context.cast(builder, value, argument_type, types.int64)
            for argument_type, value in zip(signature.args, values, strict=True)
        ]

    def call(self, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, arguments)

    def offset(self, pointer: ir.Value, index: ir.Value | int, stride: ir.Value | int = 1) -> Any:
        index, stride = (
            _INT64(each) if isinstance(each, int) else each for each in (index, stride)
        )
        return self.builder.gep(pointer, [self.builder.mul(index, stride)])

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
        mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(first, second, mask)

    def broadcast(self, scalar: ir.Value) -> ir.Value:
        empty = ir.Constant(ir.VectorType(scalar.type, LANE_COUNT), ir.Undefined)
        vector = self.builder.insert_element(empty, scalar, _INT32(0))
        return self.shuffle(vector, empty, [0] * LANE_COUNT)

    def make_mask(self, vector_index: int, count: ir.Value) -> ir.Value:
        """Select the lanes of vector `vector_index` that are among the first `count` values."""
        lanes = [vector_index * LANE_COUNT + lane for lane in range(LANE_COUNT)]
        indices = ir.Constant(ir.VectorType(_INT32, LANE_COUNT), lanes)
        return self.builder.icmp_signed(
            "<", indices, self.broadcast(self.builder.trunc(count, _INT32))
        )

    def load(self, pointer: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        pointer = self.builder.bitcast(pointer, _VECTOR.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=4)
        name = f"llvm.masked.load.v{LANE_COUNT}f32.p0"
        return self.call(name, _VECTOR, pointer, _INT32(4), mask, _VECTOR(None))

    def store(self, vector: ir.Value, pointer: ir.Value, mask: ir.Value | None = None) -> None:
        pointer = self.builder.bitcast(pointer, _VECTOR.as_pointer())
        if mask is None:
            self.builder.store(vector, pointer, align=4)
        else:
            name = f"llvm.masked.store.v{LANE_COUNT}f32.p0"
            self.call(name, ir.VoidType(), vector, pointer, _INT32(4), mask)

    def multiply_add(self, left: Any, right: Any, total: Any, is_bfloat16: bool) -> ir.Value:
        if is_bfloat16:
            left, right = (self.builder.bitcast(each, _PAIRS) for each in (left, right))
            return self.call("llvm.x86.avx512bf16.dpbf16ps.512", _VECTOR, total, left, right)
        return self.call(f"llvm.fmuladd.v{LANE_COUNT}f32", _VECTOR, left, right, total)


def _make_intrinsic(emit: Callable[..., None]) -> Kernel:
    """Wrap `emit(vectors, *arguments)`. An array arrives as a pointer, and an integer as int64."""

    @intrinsic  # type: ignore[untyped-decorator]
    def kernel(typing_context: object, *argument_types: Any) -> tuple[object, object]:
        def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
            unpacked = cgutils.unpack_tuple(builder, values[0])
            vectors = _VectorBuilder(context, builder, types.none(*signature.args[0]), unpacked)
            emit(vectors, *vectors.arguments)

        return types.none(types.StarArgTuple.from_types(argument_types)), generate

    result: Kernel = kernel
    return result


def make_tile_kernel(vector_count: int, is_bfloat16: bool) -> Kernel:
    """Return a kernel for `TILE_ROWS` rows of `max(initial + left @ panel, lower_bound)`.

    Each array argument is followed by its start offset and its row stride. `panel` is contiguous,
    with `vector_count` vectors per row. Only the first `initial_count` columns of `initial` are
    read. In bfloat16, each float32 of `left` and `panel` holds a pair of consecutive terms.
    """

    def emit(vectors: _VectorBuilder, *arguments: Any) -> None:
        left, left_start, left_stride, depth_stride, panel, panel_start = arguments[:6]
        initial, initial_start, initial_stride, initial_count = arguments[6:10]
        out, out_start, out_stride, row_count, column_count, depth, lower_bound = arguments[10:]
        builder, offset = vectors.builder, vectors.offset
        # Rows past `row_count` repeat the last one, so a partial tile needs no code of its own.
        last_row = builder.sub(row_count, _INT64(1))
        rows = [
            vectors.call("llvm.smin.i64", _INT64, _INT64(r), last_row) for r in range(TILE_ROWS)
        ]
        cells = [(row, column) for row in range(TILE_ROWS) for column in range(vector_count)]

        def locate(array: Any, start: Any, stride: Any, row: int, column: int) -> ir.Value:
            return offset(offset(offset(array, start), rows[row], stride), column, LANE_COUNT)

        totals = {}
        for row, column in cells:
            pointer = locate(initial, initial_start, initial_stride, row, column)
            value = vectors.load(pointer, vectors.make_mask(column, initial_count))
            totals[row, column] = cgutils.alloca_once_value(builder, value)
        with cgutils.for_range(builder, depth) as loop:
            panel_row = offset(offset(panel, panel_start), loop.index, vector_count * LANE_COUNT)
            right = [vectors.load(offset(panel_row, k, LANE_COUNT)) for k in range(vector_count)]
            left_column = offset(left, loop.index, depth_stride)
            for row, column in cells:
                scalar = builder.load(locate(left_column, left_start, left_stride, row, 0))
                total = totals[row, column]
                terms = vectors.broadcast(scalar), right[column], builder.load(total)
                builder.store(vectors.multiply_add(*terms, is_bfloat16), total)

        bound = vectors.broadcast(lower_bound)
        is_full = builder.icmp_signed(">=", column_count, _INT64(vector_count * LANE_COUNT))
        # A masked store is slow on AMD CPUs before Zen 4.
        with builder.if_else(is_full) as branches:
            for branch, is_masked in zip(branches, (False, True), strict=True):
                with branch:
                    for row, column in cells:
                        value = builder.load(totals[row, column])
                        # An ordered comparison propagates NaN.
                        value = builder.select(
                            builder.fcmp_ordered("<", value, bound), bound, value
                        )
                        mask = vectors.make_mask(column, column_count) if is_masked else None
                        vectors.store(value, locate(out, out_start, out_stride, row, column), mask)

    return _make_intrinsic(emit)


@_make_intrinsic
def transpose_block(vectors: _VectorBuilder, *arguments: Any) -> None:
    """Transpose a square of `LANE_COUNT`. Each array is followed by its start and row stride.

    Source rows past `row_count` repeat the last one, and only `column_count` columns are read.
    """
    source, source_start, source_stride, target, target_start, target_stride, *counts = arguments
    (row_count, column_count), offset, half = counts, vectors.offset, LANE_COUNT // 2
    last_row, mask = vectors.builder.sub(row_count, _INT64(1)), vectors.make_mask(0, column_count)
    indices = [
        vectors.call("llvm.smin.i64", _INT64, _INT64(r), last_row) for r in range(LANE_COUNT)
    ]
    rows = [
        vectors.load(offset(offset(source, source_start), index, source_stride), mask)
        for index in indices
    ]
    interleaved = [lane // 2 + lane % 2 * LANE_COUNT for lane in range(2 * LANE_COUNT)]
    for _ in range(LANE_COUNT.bit_length() - 1):
        rows = [
            vectors.shuffle(rows[index], rows[index + half], lanes)
            for index in range(half)
            for lanes in (interleaved[:LANE_COUNT], interleaved[LANE_COUNT:])
        ]
    for index, row in enumerate(rows):
        vectors.store(row, offset(offset(target, target_start), index, target_stride))


@_make_intrinsic
def copy_vector(vectors: _VectorBuilder, *arguments: Any) -> None:
    """Copy up to `count` values between two offsets, and pad the vector with zeros."""
    source, source_start, target, target_start, count = arguments
    value = vectors.load(vectors.offset(source, source_start), vectors.make_mask(0, count))
    vectors.store(value, vectors.offset(target, target_start))


def make_pairing_kernel(is_interleaved: bool) -> Kernel:
    """Return a kernel that rounds two vectors to bfloat16, and stores them as one of pairs.

    A pair is the same lane of both vectors if `is_interleaved`, and otherwise two adjacent lanes.
    """

    def emit(vectors: _VectorBuilder, *arguments: Any) -> None:
        source, first_start, first_count, second_start, second_count, target, start = arguments
        if not HAS_FAST_BFLOAT16:
            return
        first, second = (
            vectors.load(vectors.offset(source, index), vectors.make_mask(0, count))
            for index, count in ((first_start, first_count), (second_start, second_count))
        )
        pairs = vectors.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _PAIRS, second, first)
        if is_interleaved:
            lanes = [lane // 2 + lane % 2 * LANE_COUNT for lane in range(2 * LANE_COUNT)]
            pairs = vectors.shuffle(pairs, pairs, lanes)
        vectors.store(vectors.builder.bitcast(pairs, _VECTOR), vectors.offset(target, start))

    return _make_intrinsic(emit)
