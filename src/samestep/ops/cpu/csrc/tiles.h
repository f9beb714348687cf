// The innermost loops of every matrix product. Each output is one chain of multiply-adds along the inner dim, so
// neither the tile that it falls in nor the number of rows changes a bit of it.
#pragma once

#include "memory.h"

// C[rows, columns] = A[rows, depth] B[depth, columns], in fp32. The rows of B and C are contiguous.
struct Operands {
  const float* a;
  Index a_row, a_step;  // strides: from row to row, and along the inner dim
  const float* b;
  Index b_step;
  float* c;
  Index c_row;
  bool add = false;  // carry on the chains that C holds
};

// Asks for [rows, bytes] of memory a cache line at a time, so that it arrives while a loop computes. It goes down
// the rows first, because several streams are faster than one.
struct Prefetch {
  const char* line = nullptr;
  Index rows = 0, stride = 0, left = 0, row = 0;

  Prefetch() = default;
  Prefetch(Array start, Index rows, Index columns, Index stride)
      : line(start.data),
        rows(rows),
        stride(stride * start.bytes()),
        left(rows * pieces_of(columns * start.bytes(), 64)) {}

  INLINE void next() {
    if (!left) return;
    __builtin_prefetch(line, 0, 2);
    left--, line += stride;
    if (++row == rows) row = 0, line += 64 - rows * stride;
  }
};

constexpr Index TURN = 4;  // steps of a packed tile for each line that it prefetches

// With PACKED, the rows of A and the whole of B are contiguous, which saves the loop a fifth of its instructions.
template <int ROWS, int VECTORS, bool PACKED>
void tile(Index depth, const Operands& of, Prefetch* prefetch) {
  const float *a = of.a, *b = of.b;
  float* const c = of.c;
  const Index a_row = of.a_row, c_row = of.c_row;
  const Index a_step = PACKED ? 1 : of.a_step, b_step = PACKED ? VECTORS * LANES : of.b_step;
  Vector sums[ROWS][VECTORS];
  UNROLLED for (int i = 0; i < ROWS; i++) {
    UNROLLED for (int j = 0; j < VECTORS; j++) {
      sums[i][j] = of.add ? load(c + i * c_row + j * LANES) : Vector{};
      if (PACKED) __builtin_prefetch(c + i * c_row + (VECTORS + j + 1) * LANES - 1, 1);  // the tile to the right
    }
  }
  auto step = [&]() __attribute__((always_inline)) {
    Vector row[VECTORS];
    UNROLLED for (int j = 0; j < VECTORS; j++) row[j] = load(b + j * LANES);
    UNROLLED for (int i = 0; i < ROWS; i++) {
      const Vector factor = splat(a[i * a_row]);
      UNROLLED for (int j = 0; j < VECTORS; j++) accumulate(sums[i][j], factor, row[j]);
    }
    a += a_step, b += b_step;
  };
  if constexpr (PACKED) {
    Prefetch ahead = *prefetch;
    for (; depth >= TURN; depth -= TURN) {
      ahead.next();
      UNROLLED for (int turn = 0; turn < TURN; turn++) step();
    }
    *prefetch = ahead;
  }
  for (; depth; depth--) step();
  UNROLLED for (int i = 0; i < ROWS; i++) {
    UNROLLED for (int j = 0; j < VECTORS; j++) store(c + i * c_row + j * LANES, sums[i][j]);
  }
}

template <int... SHAPE>
INLINE auto any_tile(Index rows, Index vectors, std::integer_sequence<int, SHAPE...>) {
  static constexpr decltype(&tile<1, 1, false>) TILES[] = {
      tile<SHAPE / TILE_VECTORS + 1, SHAPE % TILE_VECTORS + 1, false>...};
  return TILES[(rows - 1) * TILE_VECTORS + vectors - 1];
}

// How much of what is `left` the next tile takes. The last two share evenly, since a thin tile is slow.
inline Index next_share(Index left, Index full) {
  return left <= full ? left : left < 2 * full ? (left + 1) / 2 : full;
}

// A product of operands that are in cache. B and C are padded to whole vectors.
OUT_OF_LINE inline void multiply(Index rows, Index columns, Index depth, Operands of) {
  for (Index left = pieces_of(columns, LANES), vectors; left; left -= vectors) {
    vectors = next_share(left, TILE_VECTORS);
    Operands part = of;
    for (Index row = 0, taken; row < rows; row += taken) {
      taken = next_share(rows - row, TILE_ROWS);
      any_tile(taken, vectors, std::make_integer_sequence<int, TILE_ROWS * TILE_VECTORS>{})(depth, part, nullptr);
      part.a += taken * of.a_row, part.c += taken * of.c_row;
    }
    of.b += vectors * LANES, of.c += vectors * LANES;
  }
}

// Four columns of LANES rows, each as a vector.
INLINE void load_columns(const float* from, Index stride, Vector (&columns)[4]) {
  Vector quads[4];
  UNROLLED for (int i = 0; i < 4; i++) quads[i] = load_quads(from + i * stride, 4 * stride);
  UNROLLED for (int i = 0; i < 4; i += 2) {
    const Vector upper =
        i ? pick<2, 6, 3, 7>(quads[0], quads[1], Lanes{}) : pick<0, 4, 1, 5>(quads[0], quads[1], Lanes{});
    const Vector lower =
        i ? pick<2, 6, 3, 7>(quads[2], quads[3], Lanes{}) : pick<0, 4, 1, 5>(quads[2], quads[3], Lanes{});
    columns[i] = pick<0, 1, 4, 5>(upper, lower, Lanes{});
    columns[i + 1] = pick<2, 3, 6, 7>(upper, lower, Lanes{});
  }
}

// Write the transpose of [rows, columns], with its rows padded with zeros to whole vectors.
OUT_OF_LINE inline void transpose(Index rows, Index columns, Array from, Index from_row, float* to, Index to_row) {
  constexpr Index RUN = 64;  // columns that are widened or padded at a time
  alignas(64) float staged[LANES * RUN];
  for (Index i = 0; i < rows; i += LANES) {
    for (Index first = 0, count; first < columns; first += count) {
      const Array source = from + (i * from_row + first);
      const bool direct = !from.bf16 && i + LANES <= rows && first + 4 <= columns;
      count = direct ? (columns - first) / 4 * 4 : least(RUN, columns - first);
      if (!direct) {
        if (i + LANES > rows) std::memset(staged, 0, sizeof staged);
        copy_rows(least(LANES, rows - i), count, source, from_row, staged, RUN, true);
      }
      const float* in = direct ? source.floats() : staged;
      const Index stride = direct ? from_row : RUN;
      float* out = to + first * to_row + i;
      for (Index left = count; left > 0; left -= 4, in += 4, out += 4 * to_row) {
        Vector turned[4];
        load_columns(in, stride, turned);
        UNROLLED for (int j = 0; j < 4; j++) if (j < left) store(out + j * to_row, turned[j]);
      }
    }
  }
}
