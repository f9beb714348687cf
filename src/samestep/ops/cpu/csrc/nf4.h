// Matrices in NF4, laid out as ops/nf4.py says. A product dequantizes a few rows at a time, which stay in cache, and
// gives them to the kernel of linear.h, so its bits are those of the dequantized matrix.
#pragma once

#include "linear.h"

constexpr Index NF4_BLOCK = 64;
constexpr float NF4_LEVELS[16] = {
    -1.0f,                 -0.6961928009986877f,  -0.5250730514526367f,  -0.39491748809814453f,
    -0.28444138169288635f, -0.18477343022823334f, -0.09105003625154495f, 0.0f,
    0.07958029955625534f,  0.16093020141124725f,  0.24611230194568634f,  0.33791524171829224f,
    0.44070982933044434f,  0.5626170039176941f,   0.7229568362236023f,   1.0f};

// The two levels of each byte, so that one load fetches both.
constexpr struct LevelPairs {
  alignas(64) float of[256][2] = {};
  constexpr LevelPairs() {
    for (int byte = 0; byte < 256; byte++) of[byte][0] = NF4_LEVELS[byte >> 4], of[byte][1] = NF4_LEVELS[byte & 15];
  }
} NF4_PAIRS;

template <int... PAIR>
INLINE Vector levels_of(const uint8_t* codes, std::integer_sequence<int, PAIR...>) {
  using Pairs = double __attribute__((vector_size(4 * LANES)));
  auto pair = [](uint8_t byte) {
    double both;
    std::memcpy(&both, NF4_PAIRS.of[byte], sizeof both);
    return both;
  };
  return (Vector)Pairs{pair(codes[PAIR])...};
}

struct Nf4Matrix {
  const uint8_t* codes;
  const float* scales;

  Nf4Matrix(Weight weight, Index inputs)
      : codes((const uint8_t*)weight.data),
        scales((const float*)(codes + round_up(weight.outputs * inputs, NF4_BLOCK) / 2)) {}

  // Elements begin..end-1 of the flat matrix.
  OUT_OF_LINE void dequantize(Index begin, Index end, float* to) const {
    for (Index at = begin; at < end;) {
      const float scale = scales[at / NF4_BLOCK];
      if (at % NF4_BLOCK || at + NF4_BLOCK > end) {
        *to++ = NF4_PAIRS.of[codes[at / 2]][at % 2] * scale, at++;
        continue;
      }
      const uint8_t* const block = codes + at / 2;
      UNROLLED for (int j = 0; j < NF4_BLOCK; j += LANES) {
        store(to + j, levels_of(block + j / 2, std::make_integer_sequence<int, LANES / 2>{}) * scale);
      }
      at += NF4_BLOCK, to += NF4_BLOCK;
    }
  }
};

// Write `count` matrices one above the other.
EXPORTED void nf4_dequantize(const Weight* weights, Index count, float* to, Index inputs, Index threads) {
  constexpr Index SHARE = 1 << 15;
  for (Index i = 0; i < count; to += weights[i++].outputs * inputs) {
    const Index size = weights[i].outputs * inputs;
    for_each_task(pieces_of(size, SHARE), threads_for(size, threads), [&](Index task) {
      Nf4Matrix(weights[i], inputs).dequantize(task * SHARE, least(size, (task + 1) * SHARE), to + task * SHARE);
    });
  }
}

// As `linear`.
EXPORTED void nf4_linear(const float* x, const Weight* weights, Index count, float* y, Index rows, Index inputs,
                         Index threads) {
  share_out(x, weights, count, y, rows, inputs, threads, [](Linear part, Weight weight, Index begin) {
    const Index at_once = part.rows <= FEWEST_ROWS ? LANES : part.rows <= FEW_ROWS ? PANEL : round_up(80, PANEL);
    const Scratch some(at_once * part.inputs);
    part.weights = some;
    for (const Index end = begin + part.outputs; begin < end; begin += at_once, part.y += at_once) {
      part.outputs = least(at_once, end - begin);
      Nf4Matrix(weight, part.inputs).dequantize(begin * part.inputs, (begin + part.outputs) * part.inputs, some);
      part.run();
    }
  });
}
