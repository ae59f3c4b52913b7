// RMSNorm and LayerNorm of one row.
#pragma once
#include "vector.h"

struct Norm {
  const float *weight, *bias;  // with a bias it is LayerNorm
  float eps;
};

// out = residual + norm(x). `residual` may be null, and `out` may be either input.
inline void normalize(const Norm& norm, const float* x, Index width, const float* residual,
                      float* out) {
  Floats sum{}, squares{};
  if (norm.bias)
    for (Index i = 0; i < width; i += LANES) sum += load(x + i, width - i);
  float mean = sum_lanes(sum) / width;
  for (Index i = 0; i < width; i += LANES) {
    Floats centred = load(x + i, width - i, mean) - mean;
    squares = mul_add(centred, centred, squares);
  }
  float scale = 1 / std::sqrt(sum_lanes(squares) / width + norm.eps);
  for (Index i = 0; i < width; i += LANES) {
    Index left = width - i;
    Floats y = (load(x + i, left) - mean) * scale * load(norm.weight + i, left);
    if (norm.bias) y += load(norm.bias + i, left);
    if (residual) y += load(residual + i, left);
    store(out + i, y, left);
  }
}
