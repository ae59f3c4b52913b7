// The C functions that Python calls. This file is compiled once for each build in setup.py.
#include "attention.h"
#include "experts.h"
#include "limits.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// How many of AVX2, AVX-512 and AVX-512 with VNNI this CPU runs. Ask the portable build.
EXPORT Index baton_x86_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512dq")) return 1;
  return __builtin_cpu_supports("avx512vnni") ? 3 : 2;
#else
  return 0;
#endif
}

EXPORT Index baton_matrix_bytes(const Matrix* m) {
  return m->panels() * (m->extras_bytes() + m->panel_bytes());
}

// Returns whether the matrix's format could hold all these rows.
EXPORT Index baton_pack(Index threads, const Matrix* m, Index first_row, Index rows,
                        const uint8_t* values, Index row_bytes, const uint8_t* exponents) {
  std::atomic<bool> held = true;
  parallel(threads, ceil_div(rows, PANEL), [&](Index task) {
    for (Index i = task * PANEL; i < std::min(rows, (task + 1) * PANEL); i++) {
      const uint8_t* own_exponents = exponents + i * m->inputs / MXFP4_GROUP;
      if (!pack_row(*m, first_row + i, values + i * row_bytes, own_exponents)) held = false;
    }
  });
  return held;
}

// Returns how many ids lie outside the table; if any does, nothing is read.
EXPORT Index baton_embed(Index threads, const Matrix* m, const int32_t* ids, Index rows,
                         float* out) {
  Index outside = std::count_if(ids, ids + rows, [&](Index i) { return i < 0 || i >= m->outputs; });
  if (outside) return outside;
  parallel_rows(threads, rows, m->inputs,
                [&](Index row) { unpack_row(*m, ids[row], out + row * m->inputs); });
  return 0;
}

EXPORT void baton_linear(Index threads, const Matrix* m, const float* x, Index rows,
                         const Norm* norm, const float* residual, float* out) {
  Product product{m, rows, residual, out};
  multiply(threads, &product, 1, [&](Index row) { return x + row * m->inputs; }, norm);
}

EXPORT void baton_norm(Index threads, const Norm* norm, const float* x, Index rows, Index width,
                       const float* residual, float* out) {
  parallel_rows(threads, rows, width, [&](Index row) {
    Index at = row * width;
    normalize(*norm, x + at, width, residual ? residual + at : nullptr, out + at);
  });
}

EXPORT void baton_attention(Index threads, const Attention* layer, const Batch* batch, float* qkv,
                            void* cache, Index cache_itemsize, float* out) {
  if (cache_itemsize == sizeof(Half)) attend(threads, *layer, *batch, qkv, (Half*)cache, out);
  else attend(threads, *layer, *batch, qkv, (float*)cache, out);
}

EXPORT void baton_experts(Index threads, const Matrix* gated, const Matrix* down, Index count,
                          const float* x, Index rows, const float* router_logits, Index top_k,
                          Index renormalize, float* out) {
  mix_experts(threads, gated, down, count, x, rows, router_logits, top_k, renormalize, out);
}

EXPORT void baton_log_softmax(Index threads, const float* x, Index rows, Index width, float* out) {
  parallel_rows(threads, rows, width,
                [&](Index row) { log_softmax(x + row * width, width, out + row * width); });
}

EXPORT void baton_top(Index threads, const float* x, Index rows, Index width, Index k,
                      int64_t* ids) {
  if (k == 0) return;
  parallel_rows(threads, rows, width,
                [&](Index row) { top(x + row * width, width, k, ids + row * k); });
}

EXPORT void baton_truncate(Index threads, float* x, Index rows, Index width, const float* min_p,
                           const int32_t* top_k, const float* top_p) {
  parallel_rows(threads, rows, width, [&](Index row) {
    truncate_row(x + row * width, width, min_p[row], top_k[row], top_p[row]);
  });
}

EXPORT void baton_draw(Index threads, const float* x, Index rows, Index width, const float* uniform,
                       int64_t* ids) {
  parallel_rows(threads, rows, width,
                [&](Index row) { ids[row] = draw(x + row * width, width, uniform[row]); });
}

EXPORT Index baton_read_only(Index threads, const uint8_t* data, Index bytes) {
  return read_only(threads, data, bytes);
}

EXPORT Index baton_multiply_only(Index threads) { return multiply_only(threads); }
