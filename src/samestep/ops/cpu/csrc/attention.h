// Causal attention with QK-norm and rotary positions. Training, reading a prompt and decoding are one function.
//
// A score's lane follows from its key's absolute position, and later keys get a weight of exactly 0. So a query's
// result does not depend on which other queries share its band. The backward pass computes the weights again.
#pragma once

#include "rows.h"
#include "tiles.h"

constexpr Index KEY_BLOCK = 64;  // CACHE_BLOCK. Keys lie as [blocks][width][KEY_BLOCK], ready to be multiplied
constexpr Index KEY_RUN = 96;    // keys or values that stay in the first-level cache together
constexpr Index BAND = 48;       // queries that go through the products together, at most
static_assert(BAND <= NORM_ROWS);

// The arguments, as Python packs them.
struct Attention {
  void *qkv, *query_gain, *key_gain;  // the gains may be null
  const float *cos, *sin;             // [positions, width]; the first half of `sin` is negated
  void *cached_keys, *cached_values;  // null in training
  const Index *slots, *starts;
  Index cache_slots, capacity, rows, length, queries, keys, width, bf16, threads;
  double eps;

  Index work() const { return rows * length * queries * width * capacity; }
};

// One key head of one row, with the query heads that share it. A line is one head of one token, as padded fp32.
class KeyHead {
  const Attention& a;
  const Index row, head;
  const Index width = a.width, padded = round_up(width, LANES), length = a.length, group = a.queries / a.keys;
  const Index columns = (a.queries + 2 * a.keys) * width, start = a.starts ? a.starts[row] : 0;
  const Array qkv = Array(a.qkv, a.bf16);
  const Index first_key = row * length * columns + (a.queries + head) * width, first_value = first_key + a.keys * width;
  const Scratch gains{2 * padded};  // the queries' and the keys'; ones without a QK-norm

  // Some neighbouring queries or keys. Queries are counted token by token, and in a token head by head.
  struct Band {
    Index count;
    bool of_keys;
    Index positions[BAND], in_qkv[BAND], in_result[BAND];
    float scales[BAND];  // of the QK-norm

    Index seen() const { return positions[count - 1] + 1; }     // keys that matter to any of these queries
    Index stride() const { return round_up(seen(), 16) | 16; }  // of a matrix with a column for each
  };

  // Short rows take few queries at a time, or half of their scores would be masked.
  const Index band_size = least(length * group, length* group > 256 ? BAND : 16);
  const Index band_floats = band_size * (round_up(start + length, 16) | 16);

  void choose_queries(Band& band, Index first) const {
    band.count = least(band_size, length * group - first), band.of_keys = false;
    for (Index i = 0, token = first / group, member = first % group; i < band.count; i++) {
      const Index column = (head * group + member) * width;
      band.positions[i] = start + token;
      band.in_qkv[i] = (row * length + token) * columns + column;
      band.in_result[i] = (row * length + token) * a.queries * width + column;
      if (++member == group) member = 0, token++;
    }
  }

  void choose_keys(Band& band, Index first) const {
    band.count = least(BAND, length - first), band.of_keys = true;
    for (Index i = 0; i < band.count; i++)
      band.positions[i] = start + first + i, band.in_qkv[i] = first_key + (first + i) * columns;
  }

  // Copy a band's lines out of a tensor, or into one. Evenly spaced ones go in one call.
  void gather(const Band& band, Array tensor, const Index* places, float* lines) const {
    const Index every = band.of_keys ? 1 : group;
    for (Index i = 0; i < least(every, band.count); i++)
      copy_rows(pieces_of(band.count - i, every), width, tensor + places[i], spacing(band, places), lines + i * padded,
                every * padded, true);
  }
  void scatter(const Band& band, const float* lines, Array tensor, const Index* places) const {
    const Index every = band.of_keys ? 1 : group;
    for (Index i = 0; i < least(every, band.count); i++)
      copy_rows(pieces_of(band.count - i, every), width, lines + i * padded, every * padded, tensor + places[i],
                spacing(band, places));
  }
  Index spacing(const Band& band, const Index* places) const {
    return places == band.in_qkv ? columns : a.queries * width;
  }

  // Turn each line's pairs of columns by its position's angles. Forward, the QK-norm comes first; backward, the
  // angles are negated. Either way a query takes the scores' factor.
  template <bool FORWARD>
  void rotate(const Band& band, const float* from, float* to) const {
    const Index half = width / 2, whole = half / LANES * LANES, stride = padded;
    const float *const gain = gains + band.of_keys * padded, factor = band.of_keys ? 1 : 1 / std::sqrt(float(width));
    for (Index i = 0; i < band.count; i++, from += stride, to += stride) {
      const float *const cos = a.cos + band.positions[i] * 2 * half, *const sin = a.sin + band.positions[i] * 2 * half;
      const float scale = FORWARD ? band.scales[i] * factor : factor;
      auto turn = [&](Index j, auto get, auto put) __attribute__((always_inline)) {
        auto first = get(from + j) * scale, second = get(from + half + j) * scale;
        if (FORWARD) first *= get(gain + j), second *= get(gain + half + j);
        const auto c = get(cos + j), s = get(sin + j + (FORWARD ? half : 0));
        put(to + j, first * c - second * s), put(to + half + j, second * c + first * s);
      };
      for (Index j = 0; j < whole; j += LANES)
        turn(j, [](auto at) { return load(at); }, [](auto at, auto v) { store(at, v); });
      for (Index j = whole; j < half; j++) turn(j, [](auto at) { return *at; }, [](auto at, auto v) { *at = v; });
      if (to != from)
        for (Index j = 2 * half; j < stride; j++) to[j] = 0;
    }
  }

  void read(Band& band, float* raw) const {
    gather(band, qkv, band.in_qkv, raw);
    if (a.query_gain)
      inverse_rms(band.count, width, raw, padded, a.eps, band.scales);
    else
      for (Index i = 0; i < band.count; i++) band.scales[i] = 1;
  }

  // From the gradient of a band's rotated lines, which is overwritten, to that of the `raw` ones in `qkv`.
  void unprepare(const Band& band, const float* raw, float* grad, Array grad_qkv, float* grad_gain) const {
    rotate<false>(band, grad, grad);
    if (a.query_gain)
      normalise_backward(band.count, width, grad, raw, gains + band.of_keys * padded, band.scales, grad, grad_gain);
    scatter(band, grad, grad_qkv, band.in_qkv);
  }

  // This call's keys, normalised and rotated, as [length] lines.
  OUT_OF_LINE void prepare_keys(float* lines) const {
    Band band;
    for (Index first = 0; first < length; first += BAND) {
      choose_keys(band, first);
      read(band, lines + first * padded);
      rotate<true>(band, lines + first * padded, lines + first * padded);
    }
    if (a.bf16)  // as a cache would
      for (Index j = 0; j < length * padded; j += LANES) store(lines + j, to_bf16(load(lines + j)));
  }

  void to_blocks(Array lines, Index stride, float* blocks) const {
    for (Index first = 0; first < length; first += KEY_BLOCK)
      transpose(least(KEY_BLOCK, length - first), width, lines + first * stride, stride, blocks + first * width,
                KEY_BLOCK);
  }

  // In decoding the cache comes from memory, and the tiles' own order of reading it would wait for every line.
  void fetch(const float* from, Index floats) const {
    if (length > 1) return;
    for (Index j = 0; j < floats; j += 16) __builtin_prefetch(from + j);
  }

  // [band, keys] from a band's lines and blocks.
  void against_blocks(const Band& band, const float* lines, const float* blocks, float* out) const {
    for (Index key = 0; key < band.seen(); key += KEY_BLOCK) {
      const Index count = least(KEY_BLOCK, band.seen() - key);
      fetch(blocks + key * width, KEY_BLOCK * width);
      multiply(band.count, count, width, {lines, padded, 1, blocks + key * width, KEY_BLOCK, out + key, band.stride()});
    }
  }

  // A band's lines from [band, keys] and a line for each key.
  void mix(const Band& band, const float* weights, const float* lines, float* out) const {
    for (Index key = 0; key < band.seen(); key += KEY_RUN) {
      const Index count = least(KEY_RUN, band.seen() - key);
      fetch(lines + key * padded, count * padded);
      multiply(band.count, width, count,
               {weights + key, band.stride(), 1, lines + key * padded, padded, out, padded, key > 0});
    }
  }

  // Turn scores into exp(score - top). Dividing by their sum is left to the shorter lines, through `inverses`.
  OUT_OF_LINE static void softmax(const Band& band, float* scores, float* inverses) {
    const Index stride = band.stride(), end = band.seen();
    float tops[BAND];
    for (Index i = 0; i < band.count; i++) tops[i] = largest_in(scores + i * stride, band.positions[i] + 1);
    for (Index i = 0; i < band.count; i++, scores += stride) {
      const Index last = band.positions[i] / LANES * LANES;
      const Vector top = splat(tops[i]);
      Vector total = first_lanes(exponential(load(scores + last) - top), band.positions[i] + 1 - last, 0);
      store(scores + last, total);
      for (Index j = 0; j < last; j += LANES) {
        const Vector term = exponential(load(scores + j) - top);
        store(scores + j, term);
        total += term;
      }
      for (Index j = last + LANES; j < end; j += LANES) store(scores + j, Vector{});
      inverses[i] = sum_of(total);
    }
    for (Index i = 0; i < band.count; i++) inverses[i] = 1 / inverses[i];
  }

  // From the gradient of the weights to that of the scores, in place.
  OUT_OF_LINE static void softmax_backward(const Band& band, const float* terms, const float* inverses, float* grad) {
    const Index stride = band.stride(), end = band.seen();
    float means[BAND];
    for (Index i = 0; i < band.count; i++) {
      Vector sum = {};
      for (Index j = i * stride; j < i * stride + end; j += LANES) sum = fused(load(terms + j), load(grad + j), sum);
      means[i] = sum_of(sum) * inverses[i];
    }
    for (Index i = 0; i < band.count; i++) {
      const Vector mean = splat(means[i]);
      for (Index j = i * stride; j < i * stride + end; j += LANES)
        store(grad + j, load(terms + j) * (load(grad + j) - mean));
    }
  }

  void scale_lines(const Band& band, float* lines, const float* factors) const {
    for (Index i = 0, n = padded; i < band.count; i++, lines += n) {
      const Vector factor = splat(factors[i]);
      for (Index j = 0; j < n; j += LANES) store(lines + j, load(lines + j) * factor);
    }
  }

  Array in_cache(void* cache) const {
    return Array(cache, a.bf16) + (a.slots[row] * a.keys + head) * a.capacity * width;
  }

 public:
  KeyHead(const Attention& a, Index index) : a(a), row(index / a.keys), head(index % a.keys) {
    if (!a.query_gain) {
      for (Index j = 0; j < 2 * padded; j += LANES) store(gains + j, splat(1));
      return;
    }
    copy_rows(1, width, Array(a.query_gain, a.bf16), 0, gains, 0, true);
    copy_rows(1, width, Array(a.key_gain, a.bf16), 0, gains + padded, 0, true);
  }

  void extend_cache() const {
    const Scratch lines(length * padded);
    prepare_keys(lines);
    for (Index token = 0, position = start; token < length; token++, position++) {
      const Array column = in_cache(a.cached_keys) + (position / KEY_BLOCK * KEY_BLOCK * width + position % KEY_BLOCK);
      for (Index j = 0; j < width; j++) column.set(j * KEY_BLOCK, lines[token * padded + j]);
    }
    copy_rows(length, width, qkv + first_value, columns, lines, padded);
    copy_rows(length, width, lines, padded, in_cache(a.cached_values) + start * width, width);
  }

  // Every `parts`-th band of queries, from number `part` on.
  void forward(Index part, Index parts, Array out) const {
    const Index in_blocks = round_up(start + length, KEY_BLOCK) * width;
    if (a.cached_keys) {
      const Input blocks(in_cache(a.cached_keys), 1, in_blocks),
          values(in_cache(a.cached_values), start + length, width, width);
      return attend(blocks.data, values.data, part, parts, out);
    }
    const Scratch blocks(in_blocks), lines(length * padded);
    prepare_keys(lines);
    to_blocks(lines, padded, blocks);
    copy_rows(length, width, qkv + first_value, columns, lines, padded, true);
    attend(blocks, lines, part, parts, out);
  }

  void attend(const float* key_blocks, const float* values, Index part, Index parts, Array out) const {
    const Scratch lines(band_size * padded), weights(band_floats);
    float inverses[BAND];
    Band band;
    for (Index first = part * band_size; first < length * group; first += parts * band_size) {
      choose_queries(band, first);
      read(band, lines);
      rotate<true>(band, lines, lines);
      against_blocks(band, lines, key_blocks, weights);
      softmax(band, weights, inverses);
      mix(band, weights, values, lines);
      scale_lines(band, lines, inverses);
      scatter(band, lines, out, band.in_result);
    }
  }

  void backward(Array grad, Array grad_qkv, float* grad_query_gain, float* grad_key_gain) const {
    const Index all = length * padded, in_blocks = round_up(length, KEY_BLOCK) * width;
    const Scratch keys(all), key_blocks(in_blocks), value_blocks(in_blocks), grad_keys(all), grad_values(all);
    prepare_keys(keys);
    to_blocks(keys, padded, key_blocks);
    to_blocks(qkv + first_value, columns, value_blocks);
    std::memset(grad_keys, 0, 4 * all), std::memset(grad_values, 0, 4 * all);

    const Scratch raw(BAND * padded), queries(band_size * padded), lines(band_size * padded);
    const Scratch weights(band_floats), grad_scores(band_floats);
    float inverses[BAND];
    Band band;
    for (Index first = 0; first < length * group; first += band_size) {
      choose_queries(band, first);
      read(band, raw);
      rotate<true>(band, raw, queries);
      against_blocks(band, queries, key_blocks, weights);
      softmax(band, weights, inverses);

      gather(band, grad, band.in_result, lines);
      scale_lines(band, lines, inverses);
      against_blocks(band, lines, value_blocks, grad_scores);
      softmax_backward(band, weights, inverses, grad_scores);
      for (Index key = 0; key < band.seen(); key += KEY_RUN) {
        const Index count = least(KEY_RUN, band.seen() - key), stride = band.stride(), at = key * padded;
        multiply(count, width, band.count, {weights + key, 1, stride, lines, padded, grad_values + at, padded, true});
        multiply(count, width, band.count,
                 {grad_scores + key, 1, stride, queries, padded, grad_keys + at, padded, true});
      }
      mix(band, grad_scores, keys, lines);
      unprepare(band, raw, lines, grad_qkv, grad_query_gain);
    }

    for (Index first = 0; first < length; first += BAND) {
      choose_keys(band, first);
      read(band, raw);
      unprepare(band, raw, grad_keys + first * padded, grad_qkv, grad_key_gain);
    }
    copy_rows(length, width, grad_values, padded, grad_qkv + first_value, columns);
  }
};

// Returns false, having done nothing, if a row lies outside the cache.
EXPORTED bool attention(const Attention* arguments, void* out) {
  const Attention& a = *arguments;
  const Index heads = a.rows * a.keys, threads = threads_for(a.work(), a.threads);
  for (Index row = 0; a.cached_keys && row < a.rows; row++)
    if (a.slots[row] < 0 || a.slots[row] >= a.cache_slots || a.starts[row] < 0 || a.starts[row] > a.capacity - a.length)
      return false;
  // Where there are too few key heads to go round, threads share one's queries, and its keys must be stored first.
  const Index parts =
      threads == 1 ? 1 : least(pieces_of(a.length * a.queries / a.keys, BAND), pieces_of(2 * threads, heads));
  if (a.cached_keys && parts > 1) for_each_task(heads, threads, [&](Index task) { KeyHead(a, task).extend_cache(); });
  for_each_task(heads * parts, threads, [&](Index task) {
    const KeyHead head(a, task / parts);
    if (a.cached_keys && parts == 1) head.extend_cache();
    head.forward(task % parts, parts, Array(out, a.bf16));
  });
  return true;
}

EXPORTED void attention_backward(const Attention* arguments, void* grad, void* grad_qkv, void* grad_query_gain,
                                 void* grad_key_gain) {
  const Attention& a = *arguments;
  const Index heads = a.rows * a.keys, padded = round_up(a.width, LANES);
  const Scratch of_queries(heads * padded), of_keys(heads * padded);  // each task's part of the gains' gradients
  std::memset(of_queries, 0, 4 * heads * padded), std::memset(of_keys, 0, 4 * heads * padded);
  for_each_task(heads, threads_for(a.work(), a.threads), [&](Index task) {
    KeyHead(a, task).backward(Array(grad, a.bf16), Array(grad_qkv, a.bf16), of_queries + task * padded,
                              of_keys + task * padded);
  });
  if (!a.query_gain) return;
  add_rows(of_queries, heads, a.width, Array(grad_query_gain, a.bf16));
  add_rows(of_keys, heads, a.width, Array(grad_key_gain, a.bf16));
}
