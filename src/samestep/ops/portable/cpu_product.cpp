// The exact product on x86's 16-bit multiply-adds, with the rounding onto grids in the same pass.
// products.py is the plain version, and the tests hold this one to it.

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>

#ifdef CPU_CAPABILITY_AVX512
constexpr int LANES = 16, ROWS = 8;
#define X86(name) _mm512_##name
using Raw = __m512i;
#else
constexpr int LANES = 8, ROWS = 4;
#define X86(name) _mm256_##name
using Raw = __m256i;
#endif
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(2 * LANES)));

constexpr int BITS = 13, SMALLEST_UNIT = -100;
constexpr int RUN = 16;  // pairs of terms that an int32 can add: each product is below 2^26

// A line is a row of the left matrix or a column of the right one. One of its two last strides is 1.
struct Matrices {
  const float* data;
  int64_t lines, matrix_stride, line_stride, term_stride, already_whole;
};

// These two touch only the first `count` lanes, which may be none or more than all.
#ifdef CPU_CAPABILITY_AVX512
static inline __mmask16 mask(int64_t count) { return (1 << std::clamp<int64_t>(count, 0, LANES)) - 1; }
static inline Floats load(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(mask(count), from); }
static inline void store(float* to, Floats values, int64_t count) { _mm512_mask_storeu_ps(to, mask(count), values); }
#else
static inline Raw mask(int64_t count) { return (Raw)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count); }
static inline Floats load(const float* from, int64_t count) { return _mm256_maskload_ps(from, mask(count)); }
static inline void store(float* to, Floats values, int64_t count) {
  count >= LANES ? _mm256_storeu_ps(to, values) : _mm256_maskstore_ps(to, mask(count), values);
}
#endif

// Magnitudes are compared as integers, which puts NaN above infinity.
static inline Ints larger(Ints largest, Floats values) {
  Ints magnitude = (Ints)values & 0x7FFFFFFF;
  return magnitude > largest ? magnitude : largest;
}

static inline Ints rounded(Floats values) { return (Ints)X86(cvtps_epi32)(values); }

// Each lane of `sums` gains the two products of that lane's int16 pairs.
static inline Ints multiply_add(Ints sums, Ints a, Ints b) {
#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((Raw)sums, (Raw)a, (Raw)b);
#else
  return (Ints)((Words)sums + (Words)X86(madd_epi16)((Raw)a, (Raw)b));
#endif
}

// Rounds LANES lines onto their grids. panel[0] gets their units, and panel[1 + p] their terms 2p and 2p + 1.
static void pack(const Matrices& x, int64_t matrix, int64_t first, int64_t terms, Ints* panel) {
  const int64_t lines = std::min<int64_t>(LANES, x.lines - first), pairs = (terms + 1) / 2;
  const int64_t line_stride = x.line_stride, term_stride = x.term_stride;
  const float* from = x.data + matrix * x.matrix_stride + first * line_stride;
  Ints largest = {};
  if (term_stride != 1) {
    for (int64_t t = 0; t < terms; t++) largest = larger(largest, load(from + t * term_stride, lines));
  } else {
    for (int line = 0; line < lines; line++) {
      Ints some = {};
      for (int64_t t = 0; t < terms; t += LANES) some = larger(some, load(from + line * line_stride + t, terms - t));
      int32_t most = 0;
      for (int lane = 0; lane < LANES; lane++) most = std::max(most, +some[lane]);
      largest[line] = most;
    }
  }
  Ints exponent = (Ints)(((Words)largest + (1 << (23 - BITS))) >> 23 & 255) - (126 + BITS);
  exponent = x.already_whole ? Ints{} : exponent < SMALLEST_UNIT ? SMALLEST_UNIT : exponent;
  const Floats scale = (Floats)((127 - exponent) << 23);
  *panel++ = largest < 0x7F800000 ? (127 + exponent) << 23 : 0x7FC00000;

  if (term_stride != 1) {
    for (int64_t p = 0; p < pairs; p++) {
      Ints even = rounded(load(from + 2 * p * term_stride, lines) * scale);
      Ints odd = rounded(load(from + (2 * p + 1) * term_stride, 2 * p + 1 < terms ? lines : 0) * scale);
      panel[p] = (even & 0xFFFF) | (Ints)((Words)odd << 16);
    }
    return;
  }
  for (int64_t t = 0; t < terms; t += LANES) {
    for (int line = 0; line < LANES; line++) {
      Floats values = load(from + line * line_stride + t, line < lines ? terms - t : 0);
      Shorts whole = __builtin_convertvector(rounded(values * scale[line]), Shorts);
      for (int p = 0; p < LANES / 2; p++) memcpy((int32_t*)(panel + t / 2 + p) + line, (int32_t*)&whole + p, 4);
    }
  }
}

// ROWS lines of the left panel `a`, from that lane on, times the right panels `b` and `b + size`.
static void tile(const int32_t* a, const Ints* b, int64_t size, int64_t pairs, float* out, int64_t stride,
                 int64_t rows, int64_t columns) {
  // The exact sums are high × 2^16 + low. Each run ends with a carry, before `low` can overflow.
  Ints low[ROWS][2] = {}, high[ROWS][2] = {};
  for (int64_t start = 1; start <= pairs; start += RUN) {
    for (int64_t p = start; p < std::min(start + RUN, pairs + 1); p++) {
#pragma GCC unroll 8
      for (int row = 0; row < ROWS; row++) {
        const Ints left = Ints{} + a[p * LANES + row];
        low[row][0] = multiply_add(low[row][0], left, b[p]);
        low[row][1] = multiply_add(low[row][1], left, b[size + p]);
      }
    }
#pragma GCC unroll 16
    for (int each = 0; each < 2 * ROWS; each++) {
      high[each / 2][each % 2] += low[each / 2][each % 2] >> 16;
      low[each / 2][each % 2] &= 0xFFFF;
    }
  }
#pragma GCC unroll 16
  for (int each = 0; each < 2 * ROWS; each++) {
    const int row = each / 2, half = each % 2;
    // Two pieces that float32 holds exactly, so that adding them is the one rounding.
    const Ints top = high[row][half] >> 8, bottom = (high[row][half] & 0xFF) << 16 | low[row][half];
    const Floats exact = __builtin_convertvector(top, Floats) * 0x1p24f + __builtin_convertvector(bottom, Floats);
    const Floats result = exact * (Floats)(Ints{} + a[row]) * (Floats)b[half * size];
    store(out + row * stride + half * LANES, result, row < rows ? columns - half * LANES : 0);
  }
}

// out[batch, a.lines, b.lines], for fewer than 2^20 terms.
extern "C" void product(const Matrices* a, const Matrices* b, float* out, int64_t batch, int64_t terms, int64_t threads) {
  const int64_t m = a->lines, n = b->lines, size = 1 + (terms + LANES - 1) / LANES * LANES / 2;
  const int64_t down = (m + LANES - 1) / LANES, across = (n + 2 * LANES - 1) / (2 * LANES), panels = down + 2 * across;
  struct alignas(64) Aligned { Ints lanes; };
  std::unique_ptr<Aligned[]> memory(new Aligned[batch * panels * size * sizeof(Ints) / 64 + 1]);
  Ints* packed = (Ints*)memory.get();
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(2)
    for (int64_t matrix = 0; matrix < batch; matrix++)
      for (int64_t i = 0; i < panels; i++)
        pack(i < down ? *a : *b, matrix, (i < down ? i : i - down) * LANES, terms, packed + (matrix * panels + i) * size);
#pragma omp for collapse(2)
    for (int64_t matrix = 0; matrix < batch; matrix++)
      for (int64_t j = 0; j < n; j += 2 * LANES)
        for (int64_t i = 0; i < m; i += ROWS) {
          const Ints* mine = packed + matrix * panels * size;
          tile((const int32_t*)(mine + i / LANES * size) + i % LANES, mine + (down + j / LANES) * size, size,
               (terms + 1) / 2, out + (matrix * m + i) * n + j, n, m - i, n - j);
        }
  }
}
