// Kernels that take each row by itself: RMSNorm, the SwiGLU gate, and log-probs.
#pragma once

#include "memory.h"
#include "threads.h"

constexpr Index NORM_ROWS = 64;  // at most, in one call of the functions below

// Rows that stay in the first-level cache together.
inline Index run_of(Index width) { return most(4, least(NORM_ROWS, 2048 / most(1, width))); }

// Call `each(first, count)` for runs of rows. The runs are fixed, so that sums over them are too.
template <class Each>
void for_each_run(Index rows, Index width, Index run, Index threads, Each each) {
  for_each_task(pieces_of(rows, run), threads_for(rows * width * 4, threads),
                [=](Index task) { each(task * run, least(run, rows - task * run)); });
}

// Add up `count` padded rows of partial sums, in order.
inline void add_rows(const float* partial, Index count, Index width, Array out) {
  const Output total(out, 1, width);
  for (Index j = 0; j < width; j += LANES) {
    Vector sum = {};
    for (Index i = 0; i < count; i++) sum += load(partial + i * round_up(width, LANES) + j);
    store(total[0] + j, sum);
  }
}

// Rows are short, so each step runs over all of them before the next begins, and their latencies overlap.
OUT_OF_LINE inline void inverse_rms(Index rows, Index width, const float* x, Index stride, float eps, float* scales) {
  for (Index i = 0; i < rows; i++, x += stride) {
    Vector squares = {};
    for (Index j = 0; j < width; j += LANES) squares = fused(load(x + j), load(x + j), squares);
    scales[i] = sum_of(squares);
  }
  for (Index i = 0; i < rows; i++) scales[i] = 1 / std::sqrt(scales[i] / width + eps);
}

// `grad`, `x` and `grad_x`, which may be `grad`, are padded rows without gaps. Adds to `grad_gain`.
OUT_OF_LINE inline void normalise_backward(Index rows, Index width, const float* grad, const float* x,
                                           const float* gain, const float* scales, float* grad_x, float* grad_gain) {
  const Index padded = round_up(width, LANES);
  float removed[NORM_ROWS];
  for (Index i = 0, at = 0; i < rows; i++) {
    Vector along = {};
    const Vector scale = splat(scales[i]);
    for (Index j = 0; j < padded; j += LANES, at += LANES) {
      const Vector term = load(grad + at) * (load(x + at) * scale);
      store(grad_gain + j, load(grad_gain + j) + term);
      along = fused(term, load(gain + j), along);
    }
    removed[i] = sum_of(along);
  }
  for (Index i = 0, at = 0; i < rows; i++) {
    const Vector scale = splat(scales[i]), share = splat(-removed[i] * (scales[i] / width));
    for (Index j = 0; j < padded; j += LANES, at += LANES)
      store(grad_x + at, fused(load(x + at), share, load(grad + at) * load(gain + j)) * scale);
  }
}

EXPORTED void rms_norm(void* x, void* gain, void* out, Index rows, Index width, double eps, Index bf16, Index threads) {
  const Input gains(Array(gain, bf16), 1, width);
  for_each_run(rows, width, run_of(width), threads, [=, gain = gains[0]](Index first, Index count) {
    const Input in(Array(x, bf16) + first * width, count, width, width);
    const Output result(Array(out, bf16) + first * width, count, width, width);
    float scales[NORM_ROWS];
    inverse_rms(count, width, in.data, in.stride, eps, scales);
    for (Index i = 0, n = width; i < count; i++) {
      const float *const from = in[i], *const by = gain, scale = scales[i];
      float* const to = result[i];
      for (Index j = 0; j < n; j += LANES) store(to + j, load(from + j) * scale * load(by + j));
    }
  });
}

EXPORTED void rms_norm_backward(void* grad, void* x, void* gain, void* grad_x, void* grad_gain, Index rows, Index width,
                                double eps, Index bf16, Index threads) {
  const Index padded = round_up(width, LANES), run = run_of(width), runs = pieces_of(rows, run);
  const Input gains(Array(gain, bf16), 1, width);
  const Scratch partial(runs * padded);
  for_each_run(rows, width, run, threads, [&](Index first, Index count) {
    const Input incoming(Array(grad, bf16) + first * width, count, width, width);
    const Input in(Array(x, bf16) + first * width, count, width, width);
    const Output result(Array(grad_x, bf16) + first * width, count, width, width);
    float scales[NORM_ROWS], *const sums = partial + first / run * padded;
    std::memset(sums, 0, 4 * padded);
    inverse_rms(count, width, in.data, in.stride, eps, scales);
    normalise_backward(count, width, incoming.data, in.data, gains[0], scales, result.data, sums);
  });
  add_rows(partial, runs, width, Array(grad_gain, bf16));
}

INLINE Vector sigmoid(Vector x) {
  const Vector small = exponential((Vector)((Bits)x | 0x80000000));  // of -|x|, so that it cannot overflow
  return (x < 0.f ? small : splat(1)) / (1.f + small);
}

// Each row of `both` is the gate's `width` outputs and then the up projection's.
EXPORTED void swiglu(void* both, void* out, Index rows, Index width, Index bf16, Index threads) {
  for_each_run(rows, width, run_of(width), threads, [=](Index first, Index count) {
    const Input halves(Array(both, bf16) + 2 * first * width, 2 * count, width, width);
    const Output result(Array(out, bf16) + first * width, count, width, width);
    for (Index i = 0, n = width; i < count; i++) {
      const float *const gates = halves[2 * i], *const ups = halves[2 * i + 1];
      float* const to = result[i];
      for (Index j = 0; j < n; j += LANES) store(to + j, load(gates + j) * load(ups + j) * sigmoid(load(gates + j)));
    }
  });
}

EXPORTED void swiglu_backward(void* grad, void* both, void* grad_both, Index rows, Index width, Index bf16,
                              Index threads) {
  for_each_run(rows, width, run_of(width), threads, [=](Index first, Index count) {
    const Input halves(Array(both, bf16) + 2 * first * width, 2 * count, width, width);
    const Input incoming(Array(grad, bf16) + first * width, count, width, width);
    const Output result(Array(grad_both, bf16) + 2 * first * width, 2 * count, width, width);
    for (Index i = 0, n = width; i < count; i++) {
      const float *const gates = halves[2 * i], *const ups = halves[2 * i + 1], *const grads = incoming[i];
      float *const grad_gates = result[2 * i], *const grad_ups = result[2 * i + 1];
      for (Index j = 0; j < n; j += LANES) {
        const Vector gate = load(gates + j), opened = sigmoid(gate), passed = load(grads + j) * opened;
        store(grad_gates + j, passed * load(ups + j) * fused(gate, 1.f - opened, splat(1)));
        store(grad_ups + j, passed * gate);
      }
    }
  });
}

constexpr Index LOGIT_RUN = 1024;  // added in fp32, before the sums are added in double

// The largest of `count` numbers in a padded row.
INLINE float largest_in(const float* x, Index count) {
  const Index last = (count - 1) / LANES * LANES;
  Vector tops = first_lanes(load(x + last), count - last, -INFINITY);
  for (Index j = 0; j < last; j += LANES) tops = larger(load(x + j), tops);
  return largest_of(tops);
}

// Fills `facts`, [3, rows]: each row's top logit, the log of its sum of exp((logit - top) × scale), and the log-prob of
// its target, which is 0 if the target is not one of these `ids`.
EXPORTED void log_probs(void* logits, const Index* targets, float* facts, Index rows, Index ids, double scale,
                        Index bf16, Index threads) {
  for_each_run(rows, ids, 1, threads, [=](Index row, Index) {
    const Array x = Array(logits, bf16) + row * ids;
    const float factor = scale;
    float top = -INFINITY;
    double total = 0;
    for (Index first = 0; first < ids; first += LOGIT_RUN) {
      const Index count = least(LOGIT_RUN, ids - first), last = (count - 1) / LANES * LANES;
      const Input run(x + first, 1, count);
      const float* const from = run[0];
      if (const float highest = largest_in(from, count); highest > top)
        total *= std::exp((double(top) - highest) * factor), top = highest;
      const float shift = top > -INFINITY ? top : 0;  // a run may have only ids that are ruled out
      Vector sum = first_lanes(exponential((load(from + last) - shift) * factor), count - last, 0);
      for (Index j = 0; j < last; j += LANES) sum += exponential((load(from + j) - shift) * factor);
      total += sum_of(sum);
    }
    const Index target = targets[row];
    const float log_total = std::log(total);
    facts[row] = top, facts[rows + row] = log_total;
    facts[2 * rows + row] = 0 <= target && target < ids ? (x.get(target) - top) * factor - log_total : 0;
  });
}

// The gradient of the sum of weight × log-prob, from the first two rows of `facts`. `out` may be `logits`.
EXPORTED void log_probs_backward(void* logits, const Index* targets, const float* facts, const float* weights,
                                 void* out, Index rows, Index ids, double scale, Index bf16, Index threads) {
  for_each_run(rows, ids, 1, threads, [=](Index row, Index) {
    const Array x = Array(logits, bf16) + row * ids, grad = Array(out, bf16) + row * ids;
    const float top = facts[row], log_total = facts[rows + row], factor = scale, weight = -weights[row] * factor;
    const Index target = targets[row];
    const bool here = 0 <= target && target < ids;
    const float log_prob = here ? (x.get(target) - top) * factor - log_total : 0;
    for (Index first = 0; first < ids; first += LOGIT_RUN) {
      const Index count = least(LOGIT_RUN, ids - first);
      const Input run(x + first, 1, count);
      const Output result(grad + first, 1, count);
      const float* const from = run[0];
      float* const to = result[0];
      for (Index j = 0; j < count; j += LANES)
        store(to + j, exponential((load(from + j) - top) * factor - log_total) * weight);
    }
    if (here) grad.set(target, std::expm1(log_prob) * weight);  // p - 1 would be all rounding near 1
  });
}
