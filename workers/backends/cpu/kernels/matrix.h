// Packed weights: how each format is laid out, written and read.
//
// A matrix is a run of panels. A panel holds two vectors' worth of outputs, A and B, with one
// output per lane, and walks the inputs k in order. No sum ever crosses lanes, so its bits do not
// depend on the tile that it is computed in. In a gated matrix A is the gate, and B its `up`.
//
//   FP32, FP16   each k:         | A0 A1 .. | B0 B1 .. |
//   BF16         each k:         | A0 B0 | A1 B1 | ..        a shift widens A, a mask B
//   BF12         each 4 k:       | three vectors as in BF16 |     see bf12.h
//   INT8         each 64 k:      | float scales of A, of B | then
//                  each k, k+1:  | A0 A0' A1 A1' .. | B0 B0' B1 B1' .. |     (' is k+1)
//   MXFP4        each 32 k:      | exponent bytes of A, of B | then
//                  each 8 k:     | A0 A1 .. | B0 B1 .. |     eight nibbles in each word
#pragma once
#include "bf12.h"

enum Format : Index { FP32, FP16, BF16, INT8, MXFP4, BF12 };
enum Activation : Index { IDENTITY, GELU, SWIGLU, GEGLU, CLAMPED_SWIGLU };

constexpr Index PANEL = 2 * LANES;
constexpr Index STREAMS = 4;  // the most panels that a tile reads at once; padded to a multiple
constexpr Index STEP = 4;  // inputs in one turn of a tile's loop; padded to a multiple, with zeros
constexpr Index INT8_GROUP = 64, INT8_GROUP_BYTES = PANEL * (4 + INT8_GROUP);
constexpr Index MXFP4_GROUP = 32, MXFP4_GROUP_BYTES = PANEL * (1 + MXFP4_GROUP / 2);

constexpr Index step_bytes(Format format) {
  return PANEL * (format == FP32 ? 16 : format == BF12 ? 6 : 8);
}

struct Matrix {
  uint8_t* data;  // any extras come first, since BF12's loads start two bytes before a panel
  const float* bias;  // in the checkpoint's order
  Index inputs, outputs;  // outputs after the activation: half the rows of a gated matrix
  Format format;
  Activation activation;

  bool gated() const { return activation >= SWIGLU; }
  Index panel_outputs() const { return gated() ? LANES : PANEL; }
  Index panels() const { return round_up(ceil_div(outputs, panel_outputs()), STREAMS); }
  Index panel_bytes() const {
    if (format == INT8) return ceil_div(inputs, INT8_GROUP) * INT8_GROUP_BYTES;
    if (format == MXFP4) return inputs / MXFP4_GROUP * MXFP4_GROUP_BYTES;
    return ceil_div(inputs, STEP) * step_bytes(format);
  }
  Index extras_bytes() const { return format == BF12 ? Extras::bytes(inputs) : 0; }
  Extras& extras(Index i) const { return *(Extras*)(data + i * extras_bytes()); }
  uint8_t* panel(Index i) const { return data + panels() * extras_bytes() + i * panel_bytes(); }

  // The panel of a checkpoint's row, and its column there: A's lanes, then B's.
  std::pair<Index, Index> locate(Index row) const {
    if (!gated()) return {row / PANEL, row % PANEL};
    return {row % outputs / LANES, row / outputs * LANES + row % outputs % LANES};
  }
};

struct Pair { Floats a, b; };

// A nibble's three low bits, as a float's exponent and first mantissa bit, are right from 1 up.
// Below that they give 0.5 and 0.75, which 2x - 1 turns into 0 and 0.5.
INLINE Floats widen_e2m1(Words nibbles, Floats scale) {
  Floats x = (Floats)((nibbles << 22 & 7 << 22) + (126 << 23));
  return smaller(x, mul_add(x, splat(2), splat(-1))) * (Floats)((Words)scale ^ nibbles >> 3 << 31);
}

INLINE Floats widen_exponents(const uint8_t* from) {
  return (Floats)(__builtin_convertvector(load<Bytes>(from), Words) << 23);
}

// The weights for input k of a step, in one of the formats that hold floats.
template <Format FORMAT>
INLINE Pair read(const uint8_t* step, Index k) {
  if constexpr (FORMAT == BF12) {
    auto codes = [&](Index i) { return load<Shorts>(step + i * PANEL * 2); };
    Words b = (Words)(k < 3 ? codes(k) : find_fourth(codes(0), codes(1), codes(2)));
    Words a = k < 3 ? load<Words>(step + k * PANEL * 2 - 2) : b << 16;  // the load spares a shift
    return {(Floats)(a & uint32_t(CODE_BITS) << 16), (Floats)(b & uint32_t(CODE_BITS) << 16)};
  } else if constexpr (FORMAT == BF16) {
    Words both = load<Words>(step + k * PANEL * 2);
    return {(Floats)(both << 16), (Floats)(both & 0xffff0000)};
  } else {
    auto* at = (const std::conditional_t<FORMAT == FP32, float, Half>*)step + k * PANEL;
    return {widen(at), widen(at + LANES)};
  }
}

INLINE Index interleaved(Index column) { return column % LANES * 2 + column / LANES; }

INLINE Index int8_offset(Index k, Index column) {
  return PANEL * 4 + (k / 2 * PANEL + column) * 2 + k % 2;
}

template <class T>
void scatter(uint8_t* panel, Index column, const uint8_t* values, Index count) {
  for (Index k = 0; k < count; k++)
    ((T*)panel)[k * PANEL + column] = load<T>(values + k * sizeof(T));
}

inline float max_magnitude(const float* x, Index count) {
  Floats most{};
  for (Index i = 0; i < count; i += LANES) most = larger(magnitude(load(x + i, count - i)), most);
  return max_lanes(most);
}

inline void pack_int8(uint8_t* group, Index column, const float* values, Index count) {
  float scale = max_magnitude(values, count) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
  store(group + column * 4, scale);
  int32_t levels[INT8_GROUP];
  for (Index k = 0; k < INT8_GROUP; k += LANES)
    store(levels + k, nearest(load(values + k, count - k) * inverse));
  UNROLL for (Index k = 0; k < INT8_GROUP; k++) group[int8_offset(k, column)] = levels[k];
}

// `values` are of the matrix's own type; for INT8 they are floats. Only MXFP4 has `exponents`.
// Returns whether the format could hold them. Only BF12 can fail.
inline bool pack_row(const Matrix& m, Index row, const uint8_t* values, const uint8_t* exponents) {
  auto [index, column] = m.locate(row);
  uint8_t* panel = m.panel(index);
  if (m.format == BF12)
    return pack_bf12((Half*)panel + interleaved(column), m.extras(index), column,
                     (const Half*)values, m.inputs);
  if (m.format == FP32) scatter<float>(panel, column, values, m.inputs);
  if (m.format == FP16) scatter<Half>(panel, column, values, m.inputs);
  if (m.format == BF16) scatter<Half>(panel, interleaved(column), values, m.inputs);
  if (m.format == INT8)
    for (Index k = 0; k < m.inputs; k += INT8_GROUP, panel += INT8_GROUP_BYTES)
      pack_int8(panel, column, (const float*)values + k, std::min(INT8_GROUP, m.inputs - k));
  if (m.format == MXFP4)
    for (Index k = 0; k < m.inputs; k += MXFP4_GROUP, panel += MXFP4_GROUP_BYTES) {
      panel[column] = exponents[k / MXFP4_GROUP];
      scatter<uint32_t>(panel + PANEL, column, values + k / 2, MXFP4_GROUP / 8);
    }
  return true;
}

inline void unpack_row(const Matrix& m, Index row, float* out) {
  auto [index, column] = m.locate(row);
  const uint8_t* panel = m.panel(index);
  for (Index k = 0; k < m.inputs; k++) {
    const Half* halves = (const Half*)panel;
    if (m.format == FP32) out[k] = ((const float*)panel)[k * PANEL + column];
    if (m.format == BF16) out[k] = widen_bf16(halves[k * PANEL + interleaved(column)]);
    if (m.format == BF12)
      out[k] = unpack_bf12(halves + interleaved(column), m.extras(index), column, k);
    if (m.format == FP16) {
      Half first[LANES] = {halves[k * PANEL + column]};
      out[k] = widen(first)[0];
    }
    if (m.format == INT8) {
      const uint8_t* group = panel + k / INT8_GROUP * INT8_GROUP_BYTES;
      out[k] = int8_t(group[int8_offset(k % INT8_GROUP, column)]) * load<float>(group + column * 4);
    }
    if (m.format == MXFP4) {
      const uint8_t* group = panel + k / MXFP4_GROUP * MXFP4_GROUP_BYTES;
      uint32_t word = load<uint32_t>(group + PANEL + (k % MXFP4_GROUP / 8 * PANEL + column) * 4);
      Floats scale = (Floats)Words{uint32_t(group[column]) << 23};
      out[k] = widen_e2m1(Words{word >> k % 8 * 4}, scale)[0];
    }
  }
}
