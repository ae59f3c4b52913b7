// out = residual + activation(norm(x) W^T + bias), cut into tasks and tiles.
//
//                 a few panels
//              +------+------+------+
//   a band of  | task | task | task |    A band's inputs stay in the L2 cache while the panels
//   rows       +------+------+------+    stream by; a task's panels stay while its tiles go down.
//              | task | task | task |
#pragma once
#include "norm.h"
#include "tile.h"

constexpr Index BAND_ROWS = 96, PREFETCH_BYTES = 2048;

// One matrix and the rows that it multiplies, as `stage` left them.
struct Product {
  const Matrix* matrix;
  const float* x;
  Index rows;
  const float* residual;
  float* out;
};

// The padding keeps a tile's rows out of each other's cache sets.
inline Index staged_stride(const Matrix& m) { return round_up(m.inputs, INT8_GROUP) + 16; }

// Puts one row into the form that tiles read.
inline void stage(const Matrix& m, const float* x, const Norm* norm, float* to) {
  float* values = m.format == INT8 ? to + 16 : to;  // levels are written behind the reads
  if (norm) normalize(*norm, x, m.inputs, nullptr, values);
  else memcpy(values, x, m.inputs * sizeof(float));
  if (m.format != INT8) return;
  float scale = max_magnitude(values, m.inputs) / 32767, inverse = scale > 1e-30f ? 1 / scale : 0;
  Floats poison{};  // NaN if any input is, which integers would hide
  for (Index k = 0; k < round_up(m.inputs, INT8_GROUP); k += LANES) {
    Floats v = load(values + k, m.inputs - k);
    poison += v * 0.f;
    store(to + 1 + k / 2, __builtin_convertvector(nearest(v * inverse), Halves));
  }
  to[0] = scale + sum_lanes(poison);
}

INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (1.f + exponential(-of)); }
INLINE Floats gelu(Floats x) { return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x)); }

INLINE Floats gate(Activation activation, Floats x, Floats up) {
  if (activation == SWIGLU) return times_sigmoid(x, x) * up;
  if (activation == GEGLU) return gelu(x) * up;
  x = smaller(splat(7), x);
  return times_sigmoid(x, 1.702f * x) * (larger(splat(-7), smaller(splat(7), up)) + 1.f);
}

inline void finish(const Product& product, Index row, Index panel, const Pair& sums) {
  const Matrix& m = *product.matrix;
  auto biased = [&](Floats y, Index column, Index offset) {
    return m.bias ? y + load(m.bias + offset + column, m.outputs - column) : y;
  };
  auto write = [&](Floats y, Index column) {
    Index at = row * m.outputs + column, left = m.outputs - column;
    if (m.activation == GELU) y = gelu(y);
    store(product.out + at, product.residual ? y + load(product.residual + at, left) : y, left);
  };
  if (m.gated()) {
    Index column = panel * LANES;
    write(gate(m.activation, biased(sums.a, column, 0), biased(sums.b, column, m.outputs)), column);
  } else {
    write(biased(sums.a, panel * PANEL, 0), panel * PANEL);
    write(biased(sums.b, panel * PANEL + LANES, 0), panel * PANEL + LANES);
  }
}

struct Band {
  const Product* product;
  Index first, end;
};

template <Format FORMAT>
void multiply_band(const Band& band, Index first_panel, Index panels) {
  constexpr int MOST = FORMAT == MXFP4 ? ceil_div(TILE_ROWS * 2, 3) : TILE_ROWS;  // for its scales
  static_assert(MOST >= 3, "only a band of one row may have a tile of one, which is STREAMS wide");
  const Matrix& m = *band.product->matrix;
  Index stride = staged_stride(m), bytes = m.panel_bytes();
  Index tiles = ceil_div(band.end - band.first, MOST);
  // One tile prefetches just ahead of itself. Several share out the next task's weights, so that
  // memory is busy all the while they compute.
  Index pace = ceil_div(STEP, tiles);
  for (Index i = 0, row = band.first; i < tiles; i++) {
    Index rows = ceil_div(band.end - row, tiles - i);  // even tiles: 8 rows are 4 + 4, not 6 + 2
    with_constant<MOST>(rows, [&](auto size) {
      constexpr int R = size, P = R == 1 ? STREAMS : R * 2 <= MOST ? 2 : 1;
      Index lead = tiles == 1 ? PREFETCH_BYTES / P : panels * bytes;
      for (Index panel = first_panel; panel < first_panel + panels; panel += P) {
        const uint8_t* weights = m.data + panel * bytes;
        Pair sums[R * P];
        sum_tile<FORMAT, R, P>({band.product->x + row * stride, stride, m.inputs, weights, bytes,
                                weights + lead + bytes * i / tiles, pace}, sums);
        _Pragma("GCC unroll 1") for (int j = 0; j < R * P; j++)
          finish(*band.product, row + j / P, panel + j % P, sums[j]);
      }
    });
    row += rows;
  }
}

// All matrices have one shape and format.
inline void multiply(Index threads, const Product* products, Index count) {
  static constexpr decltype(&multiply_band<FP32>) BY_FORMAT[] = {
      multiply_band<FP32>, multiply_band<FP16>, multiply_band<BF16>, multiply_band<INT8>,
      multiply_band<MXFP4>};
  std::vector<Band> bands;
  for (const Product* p = products; p < products + count; p++) {
    Index step = round_up(ceil_div(p->rows, p->rows / BAND_ROWS + 1), TILE_ROWS);
    for (Index row = 0; row < p->rows; row += step)
      bands.push_back({p, row, std::min(p->rows, row + step)});
  }
  if (bands.empty()) return;
  const Matrix& m = *products->matrix;
  // Narrow tasks share out more evenly, but a lone row needs several streams to fill the bus.
  bool lone = std::any_of(bands.begin(), bands.end(), [](Band b) { return b.end - b.first == 1; });
  Index panels = lone ? STREAMS : 2, across = m.panels() / panels;
  parallel(threads, bands.size() * across, [&](Index task) {
    BY_FORMAT[m.format](bands[task / across], task % across * panels, panels);
  });
}

inline void linear(Index threads, const Matrix& m, const float* x, Index rows, const Norm* norm,
                   const float* residual, float* out) {
  static thread_local Scratch<float> scratch;
  Index stride = staged_stride(m);
  float* staged = scratch.take(rows * stride);
  parallel_rows(threads, rows, m.inputs,
                [&](Index row) { stage(m, x + row * m.inputs, norm, staged + row * stride); });
  Product product{&m, staged, rows, residual, out};
  multiply(threads, &product, 1);
}
