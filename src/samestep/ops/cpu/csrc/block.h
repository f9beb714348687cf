// A transformer block's forward pass in fp32, as one call of the other kernels. In decoding each product sweeps the
// caches, so every return to Python between two of them would start cold.
#pragma once

#include "attention.h"
#include "linear.h"
#include "rows.h"

// As Python packs it.
struct Block {
  float* attention_gain;
  Weight qkv[3], output;
  float* mlp_gain;
  Weight gate_and_up[2], down;
  double eps;
};

inline void add(const float* x, float* to, Index count) {
  Index j = 0;
  for (; j + LANES <= count; j += LANES) store(to + j, load(to + j) + load(x + j));
  for (; j < count; j++) to[j] += x[j];
}

// `arguments` lacks only its `qkv`. Returns what `attention` does.
EXPORTED bool block(const Block* weights, const Attention* arguments, float* x, float* out) {
  const Block& w = *weights;
  Attention a = *arguments;
  const Index tokens = a.rows * a.length, dim = w.output.outputs, ffn = w.gate_and_up[0].outputs;
  const Index inner = a.queries * a.width, projected = inner + 2 * a.keys * a.width;
  const Scratch stream(tokens * dim), wide(tokens * most(projected, 2 * ffn)), narrow(tokens * most(inner, ffn));

  rms_norm(x, w.attention_gain, out, tokens, dim, w.eps, false, a.threads);
  linear(out, w.qkv, 3, wide, tokens, dim, false, a.threads);
  a.qkv = wide;
  if (!attention(&a, narrow)) return false;
  linear(narrow, &w.output, 1, stream, tokens, inner, false, a.threads);
  add(x, stream, tokens * dim);

  rms_norm(stream, w.mlp_gain, out, tokens, dim, w.eps, false, a.threads);
  linear(out, w.gate_and_up, 2, wide, tokens, dim, false, a.threads);
  swiglu(wide, narrow, tokens, ffn, false, a.threads);
  linear(narrow, &w.down, 1, out, tokens, ffn, false, a.threads);
  add(stream, out, tokens * dim);
  return true;
}
