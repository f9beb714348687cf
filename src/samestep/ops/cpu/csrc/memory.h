// Kernels compute on fp32 rows that are padded to whole vectors. This file gets any tensor's rows into that form.
#pragma once

#include "vectors.h"

// Numbers in fp32 or bf16.
struct Array {
  char* data;
  bool bf16;

  Array(const void* data, bool bf16) : data((char*)data), bf16(bf16) {}
  Array(const float* data) : Array(data, false) {}

  Index bytes() const { return bf16 ? 2 : 4; }
  float* floats() const { return (float*)data; }
  uint16_t* halves() const { return (uint16_t*)data; }
  Array operator+(Index count) const { return {data + count * bytes(), bf16}; }

  float get(Index at) const { return bf16 ? ((Vector)(Bits{halves()[at]} << 16))[0] : floats()[at]; }
  void set(Index at, float value) const {
    if (bf16)
      halves()[at] = ((Bits)to_bf16(splat(value)))[0] >> 16;
    else
      floats()[at] = value;
  }
};

// Uninitialised working memory, which starts on a cache line.
class Scratch {
  float* data = nullptr;

 public:
  explicit Scratch(Index floats) {
    if (floats && posix_memalign((void**)&data, 64, 4 * floats)) std::abort();
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(data); }
  operator float*() const { return data; }
  operator Array() const { return data; }
};

// Copy [rows, columns], of which at most one side is bf16. Rows of fp32 can be `padded` with zeros to whole vectors.
OUT_OF_LINE inline void copy_rows(Index rows, Index columns, Array from, Index from_row, Array to, Index to_row,
                                  bool padded = false) {
  const Index whole = columns / LANES * LANES;
  for (; rows; rows--, from = from + from_row, to = to + to_row) {
    if (from.bf16) {
      for (Index j = 0; j < whole; j += LANES) {
        Halves halves;
        std::memcpy(&halves, from.halves() + j, sizeof halves);
        store(to.floats() + j, (Vector)(__builtin_convertvector(halves, Bits) << 16));
      }
    } else if (to.bf16) {
      for (Index j = 0; j < whole; j += LANES) {
        const Halves halves = __builtin_convertvector((Bits)to_bf16(load(from.floats() + j)) >> 16, Halves);
        std::memcpy(to.halves() + j, &halves, sizeof halves);
      }
    } else {
      for (Index j = 0; j < whole; j += LANES) store(to.floats() + j, load(from.floats() + j));
    }
    if (whole == columns) continue;
    if (padded) store(to.floats() + whole, Vector{});
    for (Index j = whole; j < columns; j++) to.set(j, from.get(j));
  }
}

// Part of a tensor as padded fp32 rows: the tensor's own memory where it is that already, and otherwise a copy.
class Rows {
  const Array tensor;
  const Index rows, columns, tensor_row;
  const Scratch copy;

 public:
  float* const data;
  const Index stride;
  float* operator[](Index row) const { return data + row * stride; }

 protected:
  Rows(Array tensor, Index rows, Index columns, Index tensor_row)
      : tensor(tensor),
        rows(rows),
        columns(columns),
        tensor_row(tensor_row),
        copy(tensor.bf16 || columns % LANES ? rows * round_up(columns, LANES) : 0),
        data(copy ? copy : tensor.floats()),
        stride(copy ? round_up(columns, LANES) : tensor_row) {}
  void read() const {
    if (copy) copy_rows(rows, columns, tensor, tensor_row, data, stride, true);
  }
  void write() const {
    if (copy) copy_rows(rows, columns, data, stride, tensor, tensor_row);
  }
};

struct Input : Rows {
  Input(Array tensor, Index rows, Index columns, Index tensor_row = 0) : Rows(tensor, rows, columns, tensor_row) {
    read();
  }
};

// What is written here has reached the tensor once this goes out of scope.
struct Output : Rows {
  Output(Array tensor, Index rows, Index columns, Index tensor_row = 0) : Rows(tensor, rows, columns, tensor_row) {}
  ~Output() { write(); }
};
