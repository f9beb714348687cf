// y = x Wᵀ, for the forward pass. W is transposed a few panels at a time, just before their use, so the weights need
// no second copy, and none can go stale.
#pragma once

#include "threads.h"
#include "tiles.h"

constexpr Index PANEL = TILE_VECTORS * LANES;  // outputs of a tile
constexpr Index DEPTH = 384;                   // inputs of a tile, at most
constexpr Index PACKED_FLOATS = 32 << 10;      // of W at a time, to stay in the second-level cache
// With few rows, as in decoding, the time goes to fetching W. It goes a panel at a time, with the next on its way.
constexpr Index FEW_ROWS = 64;
// With fewer still, it is not worth storing a panel at all.
constexpr int FEWEST_ROWS = 4;

// Some rows of x, and some rows of one W.
struct Linear {
  const float* x;
  Array weights;
  float* y;
  Index rows, outputs, inputs, y_row;

  // LANES outputs from `first` on, with W transposed in registers.
  template <int ROWS>
  void unpacked(Index first) const {
    const Index stride = inputs;
    const float *from = weights.floats() + first * stride, *const in = x;
    Vector sums[ROWS] = {};
    for (Index t = 0; t < stride; t += 4) {
      // Each turn asks for a quarter of the next LANES rows' lines at this place.
      const float* ahead = from + (LANES + t / 4 % 4 * (LANES / 4)) * stride + t / 16 * 16;
      UNROLLED for (int i = 0; i < LANES / 4; i++) __builtin_prefetch(ahead + i * stride);
      Vector columns[4];
      load_columns(from + t, stride, columns);
      UNROLLED for (int j = 0; j < 4; j++) {
        UNROLLED for (int i = 0; i < ROWS; i++) sums[i] = fused(splat(in[i * stride + t + j]), columns[j], sums[i]);
      }
    }
    UNROLLED for (int i = 0; i < ROWS; i++) store(y + i * y_row + first, sums[i]);
  }

  using TileHeights = std::make_integer_sequence<int, TILE_ROWS>;
  template <int... ROWS>
  static INLINE auto packed_tile(Index rows, std::integer_sequence<int, ROWS...>) {
    static constexpr decltype(&tile<1, 1, false>) TILES[] = {tile<ROWS + 1, TILE_VECTORS, true>...};
    return TILES[rows - 1];
  }

  // A tile of the last panel, which has fewer than PANEL outputs.
  static void ragged_tile(Index rows, Index width, Index depth, Operands of) {
    alignas(64) float whole[TILE_ROWS * PANEL];
    float* const out = std::exchange(of.c, whole);
    const Index out_row = std::exchange(of.c_row, PANEL);
    if (of.add) copy_rows(rows, width, out, out_row, whole, PANEL, true);
    multiply(rows, width, depth, of);
    copy_rows(rows, width, whole, PANEL, out, out_row);
  }

  // The part of W that the tiles ask for while they work on this one.
  Prefetch upcoming(Index column, Index span, Index first, Index depth) const {
    auto part = [&](Index output, Index input) {
      return Prefetch(weights + (output * inputs + input), span, depth, inputs);
    };
    if (rows > 8 * FEW_ROWS) return {};  // it would be evicted again before its use
    if (rows > FEW_ROWS) return first + depth < inputs ? part(column, first + depth) : part(column + span, 0);
    Prefetch next = part(column + span, first);
    const Index turns = pieces_of(rows, TILE_ROWS) * (depth / TURN);
    while (next.left > turns) next.next();  // what the tiles would not get to
    return next;
  }

  // The outputs from `begin` on.
  void in_panels(Index begin) const {
    const bool few = rows <= FEW_ROWS;
    const Index step = round_up(pieces_of(inputs, pieces_of(inputs, DEPTH)), 16);
    const Index groups = pieces_of(outputs - begin, PACKED_FLOATS / most(step, 64));
    const Index span = few ? PANEL : round_up(pieces_of(outputs - begin, groups), PANEL);
    Scratch packed(step * span);  // [panels][depth][PANEL]

    for (Index column = begin; column < outputs; column += span) {
      const Index columns = least(span, outputs - column);
      for (Index first = 0; first < inputs; first += step) {
        const Index depth = least(step, inputs - first);
        Prefetch next_w = upcoming(column, span, first, depth);
        for (Index j = 0; j < columns; j += PANEL)
          transpose(least(PANEL, columns - j), depth, weights + ((column + j) * inputs + first), inputs,
                    packed + j * depth, PANEL);
        for (Index row = 0, taken; row < rows; row += taken) {
          taken = next_share(rows - row, TILE_ROWS);
          const float* const a = x + row * inputs + first;
          Prefetch next_x(a + taken * inputs, few ? 0 : TILE_ROWS, depth, inputs);
          for (Index j = 0; j < columns; j += PANEL) {
            const Operands of{a, inputs, 1, packed + j * depth, PANEL, y + row * y_row + column + j, y_row, first > 0};
            if (j + PANEL > columns)
              ragged_tile(taken, columns - j, depth, of);
            else
              packed_tile(taken, TileHeights{})(depth, of, next_x.left ? &next_x : &next_w);
          }
        }
      }
    }
  }

  void run() const {
    Index done = 0;
    if (rows <= FEWEST_ROWS && !weights.bf16 && inputs % 4 == 0) {
      using Kernel = void (Linear::*)(Index) const;
      static constexpr Kernel BY_ROWS[FEWEST_ROWS] = {&Linear::unpacked<1>, &Linear::unpacked<2>, &Linear::unpacked<3>,
                                                      &Linear::unpacked<4>};
      for (; done + LANES <= outputs; done += LANES) (this->*BY_ROWS[rows - 1])(done);
    }
    if (done < outputs) in_panels(done);
  }
};

// A contiguous [outputs, inputs] matrix, as Python packs it.
struct Weight {
  const void* data;
  Index outputs;
};

// Cut a product into parts for the threads. `run` gets a part that lacks its `weights`, the matrix, and its first row.
template <class Run>
void share_out(const float* x, const Weight* weights, Index count, float* y, Index rows, Index inputs, Index threads,
               Run run) {
  Index outputs = 0, panels = 0;
  for (Index i = 0; i < count; i++) outputs += weights[i].outputs, panels += pieces_of(weights[i].outputs, PANEL);
  // Each task packs its own part of W, so the threads share out the outputs first, and rows only where they are many.
  threads = threads_for(rows * inputs * outputs, threads);
  Index down = 1;
  for (Index parts = 2; parts <= threads; parts++)
    if (threads % parts == 0 && rows / parts >= most(128, outputs * down / threads)) down = parts;
  const Index across = least(panels, threads / down);
  for_each_task(down * across, threads, [&](Index task) {
    const Index top = rows * (task % down) / down, bottom = rows * (task % down + 1) / down;
    // This task's outputs, counted from the start of each weight in turn.
    Index left = panels * (task / down) / across * PANEL, right = panels * (task / down + 1) / across * PANEL;
    for (Index i = 0, offset = 0; i < count; offset += weights[i++].outputs) {
      const Index begin = most(left, 0), end = least(right, weights[i].outputs);
      float* const out = y + top * outputs + offset + begin;
      if (begin < end)
        run(Linear{x + top * inputs, nullptr, out, bottom - top, end - begin, inputs, outputs}, weights[i], begin);
      left -= round_up(weights[i].outputs, PANEL), right -= round_up(weights[i].outputs, PANEL);
    }
  });
}

// Through `count` weights, their outputs side by side. Only they may be bf16. No dim is 0.
EXPORTED void linear(const float* x, const Weight* weights, Index count, float* y, Index rows, Index inputs, Index bf16,
                     Index threads) {
  share_out(x, weights, count, y, rows, inputs, threads, [bf16](Linear part, Weight weight, Index begin) {
    part.weights = Array(weight.data, bf16) + begin * part.inputs;
    part.run();
  });
}
