// Vectors of any width, in the compiler's own extensions. All that names an instruction set is in this file.
//
// Three habits keep a token's bits whatever its neighbours are. The build turns off the compiler's own fusing of
// multiplies and adds, so only `fused` fuses. The tail of a sum is padded with zeros and goes through the same vector
// code. And a sum across lanes has one order.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

// The tests define LANES, to run any width's logic on any processor.
#if defined(LANES)
#elif defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define WITH_AVX512
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define WITH_AVX2
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define WITH_NEON
#else
#define LANES 4
#endif

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

using Index = int64_t;
using Vector = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
using Lanes = std::make_integer_sequence<int, LANES>;

// A product's tile of sums must stay in registers, of which AVX2 has 16 and the others 32.
#if LANES == 16 || defined(WITH_NEON)
constexpr int TILE_ROWS = 8, TILE_VECTORS = 3;
#else
constexpr int TILE_ROWS = 6, TILE_VECTORS = 2;
#endif

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index pieces_of(Index n, Index size) { return (n + size - 1) / size; }
constexpr Index round_up(Index n, Index size) { return pieces_of(n, size) * size; }

INLINE Vector splat(float x) { return x - Vector{}; }
INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

INLINE Vector load(const float* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE void store(float* to, Vector v) { std::memcpy(to, &v, sizeof v); }

// a × b + c, rounded once where the processor can.
INLINE Vector fused(Vector a, Vector b, Vector c) {
#if defined(WITH_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(WITH_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(WITH_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum += a × b, in the register that `sum` has. Left to itself, GCC moves a tile's sums about, and spills some.
INLINE void accumulate(Vector& sum, Vector a, Vector b) {
#if defined(WITH_AVX512) || defined(WITH_AVX2)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fused(a, b, sum);
#endif
}

// Four floats from each of LANES / 4 places that lie `stride` apart.
INLINE Vector load_quads(const float* from, Index stride) {
#if defined(WITH_AVX512) || defined(WITH_AVX2)
  auto two = [stride](const float* first) {
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(first)), _mm_loadu_ps(first + stride), 1);
  };
#endif
#if defined(WITH_AVX512)
  return _mm512_insertf32x8(_mm512_castps256_ps512(two(from)), two(from + 2 * stride), 1);
#elif defined(WITH_AVX2)
  return two(from);
#else
  float lanes[LANES];
  for (int quad = 0; quad < LANES / 4; quad++) std::memcpy(lanes + 4 * quad, from + quad * stride, 16);
  return load(lanes);
#endif
}

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

// In each group of four lanes, take these four of the group's eight: 0 to 3 are a's, and 4 to 7 are b's.
template <int P, int Q, int R, int S, int... LANE>
INLINE Vector pick(Vector a, Vector b, std::integer_sequence<int, LANE...>) {
  constexpr int FROM[] = {P, Q, R, S};
  return SHUFFLE(a, b, (LANE / 4 * 4 + FROM[LANE % 4] % 4 + FROM[LANE % 4] / 4 * LANES)...);
}

// Exchange the lanes whose numbers differ in this bit.
template <int BIT, int... LANE>
INLINE Vector exchanged(Vector v, std::integer_sequence<int, LANE...>) {
  return SHUFFLE(v, v, (LANE ^ BIT)...);
}

template <int BIT = LANES / 2>
INLINE float sum_of(Vector v) {
  if constexpr (BIT == 0)
    return v[0];
  else
    return sum_of<BIT / 2>(v + exchanged<BIT>(v, Lanes{}));
}

template <int BIT = LANES / 2>
INLINE float largest_of(Vector v) {
  if constexpr (BIT == 0)
    return v[0];
  else
    return largest_of<BIT / 2>(larger(v, exchanged<BIT>(v, Lanes{})));
}

template <int... LANE>
INLINE Ints lane_numbers(std::integer_sequence<int, LANE...>) {
  return Ints{LANE...};
}

// `v` in the first `count` lanes, and `rest` in the others.
INLINE Vector first_lanes(Vector v, Index count, float rest) {
  return lane_numbers(Lanes{}) < int32_t(count) ? v : splat(rest);
}

// For x up to 87, within 3 ulps. Below -70 it is 0, since subnormal numbers are slow.
INLINE Vector exponential(Vector x) {
  constexpr float ROUNDER = 12582912 + 127;  // adding it leaves a float's biased exponent in the low bits
  const Vector shifted = fused(x, splat(1.44269504f), splat(ROUNDER)), halvings = shifted - ROUNDER;
  const Vector rest = fused(halvings, splat(2.12194440e-4f), fused(halvings, splat(-0.693359375f), x));
  Vector series = fused(rest, splat(1.f / 720), splat(1.f / 120));
  series = fused(fused(series, rest, splat(1.f / 24)), rest, splat(1.f / 6));
  series = fused(fused(fused(series, rest, splat(0.5f)), rest, splat(1.f)), rest, splat(1.f));
  return x < -70.f ? Vector{} : series * (Vector)((Bits)shifted << 23);
}

// The nearest bf16, with ties to even, in the upper half of each lane.
INLINE Vector to_bf16(Vector v) {
  const Bits nearest = ((Bits)v + 0x7FFF + ((Bits)v >> 16 & 1)) & 0xFFFF0000;
  return v == v ? (Vector)nearest : splat(NAN);
}
