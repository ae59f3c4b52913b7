// The inner loops of a matmul: R rows by P panels, with all sums in registers.
//
//                 panel 0     panel 1
//                | A | B |   | A | B |    <- the weights of input k, widened once
//   x[0][k] ->   | + | + |   | + | + |
//   x[1][k] ->   | + | + |   | + | + |    each + is one vector of sums, over k in order
#pragma once
#include "matrix.h"

struct Tile {
  const float* x;  // for INT8, a row is its float scale and then int16 levels
  Index x_stride, inputs;
  const uint8_t* panel;
  Index panel_bytes;
  const uint8_t* ahead;  // where to prefetch, moving by `pace` for each STEP bytes read
  Index pace;
};

constexpr Index STEP = sizeof(Floats);

template <int R, int P>
INLINE void accumulate(Pair (&sums)[R][P], int p, Pair w, const float* x, Index x_stride) {
  UNROLL for (int r = 0; r < R; r++) {
    Floats value = splat(x[r * x_stride]);
    sums[r][p] = {mul_add(value, w.a, sums[r][p].a), mul_add(value, w.b, sums[r][p].b)};
  }
}

template <Format FORMAT, int R, int P>
INLINE void sum_floats(const Tile& t, Pair (&sums)[R][P]) {
  constexpr Index STEPS = FORMAT == FP32 ? 2 : 1;
  _Pragma("GCC unroll 2") for (Index k = 0; k < t.inputs; k++) {
    UNROLL for (int p = 0; p < P; p++) {
      __builtin_prefetch(t.ahead + p * t.panel_bytes + k * STEPS * t.pace);
      accumulate(sums, p, read<FORMAT>(t.panel + p * t.panel_bytes, k), t.x + k, t.x_stride);
    }
  }
}

template <int R, int P>
INLINE void sum_mxfp4(const Tile& t, Pair (&sums)[R][P]) {
  for (Index k = 0; k < t.inputs; k += 8) {
    UNROLL for (int p = 0; p < P; p++) {
      const uint8_t* group = t.panel + p * t.panel_bytes + k / MXFP4_GROUP * MXFP4_GROUP_BYTES;
      const uint8_t* words = group + PANEL + k % MXFP4_GROUP * PANEL / 2;
      __builtin_prefetch(t.ahead + p * t.panel_bytes + k / 4 * t.pace);
      Pair scale{widen_exponents(group), widen_exponents(group + LANES)};
      Words a = load<Words>(words), b = load<Words>(words + 4 * LANES);
      _Pragma("GCC unroll 1") for (Index i = k; i < k + 8; i++, a >>= 4, b >>= 4)
        accumulate(sums, p, {widen_e2m1(a, scale.a), widen_e2m1(b, scale.b)}, t.x + i, t.x_stride);
    }
  }
}

// Activations have 16 bits: on AVX2 that multiplies as fast as 8, and outliers do no harm.
// A group's integer sum is exact, since 64 * 127 * 32767 < 2^31.
template <int R, int P>
INLINE void sum_int8(const Tile& t, Pair (&sums)[R][P]) {
  const uint8_t *group = t.panel, *ahead = t.ahead;
  for (Index k = 0; k < t.inputs; k += INT8_GROUP, group += INT8_GROUP_BYTES) {
    Ints a[R][P] = {}, b[R][P] = {};
    ahead += 2 * t.pace;  // the scales
    _Pragma("GCC unroll 1") for (Index pair = 0; pair < INT8_GROUP / 2; pair++, ahead += t.pace) {
      UNROLL for (int p = 0; p < P; p++) {
        const uint8_t* at = group + p * t.panel_bytes + PANEL * 4 + pair * PANEL * 2;
        __builtin_prefetch(ahead + p * t.panel_bytes);
        Shorts both = load<Shorts>(at), low = (Shorts)(load<Words>(at) << 8) >> 8, high = both >> 8;
        UNROLL for (int r = 0; r < R; r++) {
          Shorts x = (Shorts)(load<int32_t>(t.x + r * t.x_stride + 1 + k / 2 + pair) + Ints{});
          a[r][p] = dot_pairs(x, low, a[r][p]), b[r][p] = dot_pairs(x, high, b[r][p]);
        }
      }
    }
    UNROLL for (int p = 0; p < P; p++) {
      Pair scale = read<FP32>(group + p * t.panel_bytes, 0);
      UNROLL for (int r = 0; r < R; r++)
        sums[r][p] = {mul_add(__builtin_convertvector(a[r][p], Floats), scale.a, sums[r][p].a),
                      mul_add(__builtin_convertvector(b[r][p], Floats), scale.b, sums[r][p].b)};
    }
  }
}

// Writes out[R][P]. It is a function of its own, so that nothing else competes for registers.
template <Format FORMAT, int R, int P>
__attribute__((noinline)) void sum_tile(Tile t, Pair* out) {
  Pair sums[R][P] = {};
  if constexpr (FORMAT == INT8) sum_int8(t, sums);
  else if constexpr (FORMAT == MXFP4) sum_mxfp4(t, sums);
  else sum_floats<FORMAT>(t, sums);
  UNROLL for (int r = 0; r < R; r++) {
    float scale = FORMAT == INT8 ? t.x[r * t.x_stride] : 1;
    UNROLL for (int p = 0; p < P; p++)
      out[r * P + p] = {sums[r][p].a * scale, sums[r][p].b * scale};
  }
}
