// Causal attention over the paged cache.
//
// A block holds 16 tokens. For each KV head, with head_dim padded to a multiple of 16:
//
//   keys     [head_dim][16 tokens]                  a lane is a token: scores sum over dimensions
//   values   [head_dim / 16][16 tokens][16 dims]    a lane is a dimension: outputs sum over tokens
//
// A tile is a few queries that share a KV head: its query heads, token after token. It reads the
// context in spans that start at multiples of SPAN, and merges their softmaxes in order. A key
// that a query cannot see adds an exact zero, so neither tiles nor chunks show in the bits.
#pragma once
#include "norm.h"
#include "pool.h"

constexpr Index BLOCK = 16, SPAN = 256;
constexpr int BLOCK_VECTORS = BLOCK / LANES;

struct Attention {
  Index heads, kv_heads, head_dim, rotary_dim, window;
  const float *rope, *sinks;
  const Norm *q_norm, *k_norm;
  float scale;

  Index padded_dim() const { return round_up(head_dim, BLOCK); }
  Index qkv_width() const { return (heads + 2 * kv_heads) * head_dim; }
};

struct Batch {
  const int32_t *positions, *slot_mapping, *query_starts, *seq_lens, *block_tables;
  Index tokens, sequences, table_width;
};

template <class T>
struct Cache {
  T* data;
  Index kv_heads, dim;
  T* keys(Index block, Index head) const {
    return data + (block * kv_heads + head) * 2 * dim * BLOCK;
  }
  T* values(Index block, Index head) const { return keys(block, head) + dim * BLOCK; }
};

inline void rotate(float* x, const float* angles, Index half) {
  for (Index i = 0; i < half; i += LANES) {
    Index left = half - i;
    Floats a = load(x + i, left), b = load(x + half + i, left);
    Floats cos = load(angles + i, left), sin = load(angles + half + i, left);
    store(x + i, a * cos - b * sin, left);
    store(x + half + i, b * cos + a * sin, left);
  }
}

// Norms and rotates one token's q and k in place, and writes its k and v to the cache.
template <class T>
void admit(const Attention& layer, Cache<T> cache, float* qkv, Index position, Index slot) {
  Index dim = layer.head_dim, block = slot / BLOCK, offset = slot % BLOCK;
  for (Index head = 0; head < layer.heads + layer.kv_heads; head++) {
    float* x = qkv + head * dim;
    if (const Norm* norm = head < layer.heads ? layer.q_norm : layer.k_norm)
      normalize(*norm, x, dim, nullptr, x);
    if (layer.rope) rotate(x, layer.rope + position * layer.rotary_dim, layer.rotary_dim / 2);
  }
  for (Index head = 0; head < layer.kv_heads; head++) {
    const float *k = qkv + (layer.heads + head) * dim, *v = k + layer.kv_heads * dim;
    T* keys = cache.keys(block, head) + offset;
    T* values = cache.values(block, head) + offset * BLOCK;
    for (Index d = 0; d < cache.dim; d += LANES) {
      T narrowed[LANES];
      narrow(narrowed, load(k + d, dim - d));
      for (Index i = 0; i < LANES; i++) keys[(d + i) * BLOCK] = narrowed[i];
      narrow(values + d / BLOCK * BLOCK * BLOCK + d % BLOCK, load(v + d, dim - d));
    }
  }
}

struct Queries {
  const int32_t* block_table;
  Index kv_head, count;
  Index token[TILE_ROWS], head[TILE_ROWS];
  Index begin[TILE_ROWS], end[TILE_ROWS];  // the keys that each one sees; neither decreases

  Index first_span() const { return begin[0] / SPAN; }
  Index spans() const { return ceil_div(end[count - 1], SPAN) - first_span(); }
};

// A softmax in progress is padded_dim weighted values, then these two. Weights are e^(score - MAX).
enum { MAX, SUM, STATISTICS };

// sums[r] += x[r][k] * strip[k], for k from `begin` to `end`: the inner loop of both products.
// With rows a constant apart, one register points to them all.
template <Index X_STRIDE, int R, class T>
INLINE void sum_strip(Floats (&sums)[R][BLOCK_VECTORS], const float* x, const T* strip, Index begin,
                      Index end, const T* ahead) {
  _Pragma("GCC unroll 2") for (Index k = begin; k < end; k++) {
    __builtin_prefetch(ahead + k * BLOCK);
    Floats w[BLOCK_VECTORS];
    UNROLL for (int c = 0; c < BLOCK_VECTORS; c++) w[c] = widen(strip + k * BLOCK + c * LANES);
    UNROLL for (int r = 0; r < R; r++) {
      Floats value = splat(x[r * X_STRIDE + k]);
      UNROLL for (int c = 0; c < BLOCK_VECTORS; c++) sums[r][c] = mul_add(value, w[c], sums[r][c]);
    }
  }
}

template <int R>
INLINE void store_sums(float* to, Index stride, Floats (&sums)[R][BLOCK_VECTORS]) {
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int c = 0; c < BLOCK_VECTORS; c++) store(to + r * stride + c * LANES, sums[r][c]);
}

// Turns scores[from, to) into weights, of which only [begin, end) are seen.
inline void weigh(float* scores, Index from, Index to, Index begin, Index end, float* statistics) {
  std::fill(scores + from, scores + std::clamp(begin, from, to), -INFINITY);
  std::fill(scores + std::clamp(end, from, to), scores + to, -INFINITY);
  Floats most = splat(-1e30f), sum{};
  for (Index i = from; i < to; i += LANES) most = larger(load(scores + i), most);
  float max = max_lanes(most);
  for (Index i = from; i < to; i += LANES) {
    Floats weights = exponential(load(scores + i) - max);
    store(scores + i, weights);
    sum += weights;
  }
  statistics[MAX] = max, statistics[SUM] = sum_lanes(sum);
}

// The softmaxes of R queries over one span, written to `partials`. `q` is [head_dim / 16][R][16].
template <int R, class T>
void attend_span(Cache<T> cache, const Queries& tile, const float* q, Index span, float* partials) {
  alignas(64) float scores[R][SPAN];
  Index origin = span * SPAN, stride = cache.dim + STATISTICS;
  Index begin = std::max<Index>(tile.begin[0] - origin, 0);
  Index end = std::min(tile.end[R - 1] - origin, SPAN);
  Index first = begin / BLOCK, last = (end - 1) / BLOCK;
  const int32_t* blocks = tile.block_table + origin / BLOCK;
  for (Index b = first; b <= last; b++) {
    Floats sums[R][BLOCK_VECTORS] = {};
    const T* ahead = b < last ? cache.keys(blocks[b + 1], tile.kv_head)
                              : cache.values(blocks[first], tile.kv_head);
    const T* keys = cache.keys(blocks[b], tile.kv_head);
    for (Index d = 0; d < cache.dim; d += BLOCK)
      sum_strip<BLOCK>(sums, q + d * R, keys + d * BLOCK, 0, BLOCK, ahead + d * BLOCK);
    store_sums(&scores[0][b * BLOCK], SPAN, sums);
  }
  for (int r = 0; r < R; r++)
    weigh(scores[r], first * BLOCK, (last + 1) * BLOCK, tile.begin[r] - origin,
          tile.end[r] - origin, partials + r * stride + cache.dim);
  for (Index d = 0; d < cache.dim; d += BLOCK) {
    Floats sums[R][BLOCK_VECTORS] = {};
    for (Index b = first; b <= last; b++) {
      const T* strip = cache.values(blocks[b], tile.kv_head) + d * BLOCK;
      sum_strip<SPAN>(sums, &scores[0][b * BLOCK], strip, std::max<Index>(begin - b * BLOCK, 0),
                      std::min(end - b * BLOCK, BLOCK), strip + BLOCK * BLOCK);
    }
    store_sums(partials + d, stride, sums);
  }
}

// Folds one query's partial softmaxes, `stride` apart, into its output.
inline void merge(const Attention& layer, const float* partials, Index spans, Index stride,
                  float sink, float* out) {
  Index dim = layer.head_dim;
  const float* statistics = partials + layer.padded_dim();
  float max = sink;
  for (Index s = 0; s < spans; s++) max = std::max(max, statistics[s * stride + MAX]);
  float sum = exponential(splat(sink - max))[0];
  std::fill_n(out, dim, 0.f);
  for (Index s = 0; s < spans; s++) {
    Floats factor = exponential(splat(statistics[s * stride + MAX] - max));
    sum += factor[0] * statistics[s * stride + SUM];
    for (Index d = 0; d < dim; d += LANES)
      store(out + d, load(out + d, dim - d) + factor * load(partials + s * stride + d), dim - d);
  }
  for (Index d = 0; d < dim; d += LANES) store(out + d, load(out + d, dim - d) / sum, dim - d);
}

inline std::vector<Queries> plan_tiles(const Attention& layer, const Batch& batch) {
  std::vector<Queries> tiles;
  Index group = layer.heads / layer.kv_heads;
  for (Index s = 0; s < batch.sequences; s++) {
    Index start = batch.query_starts[s], tokens = batch.query_starts[s + 1] - start;
    for (Index kv_head = 0; kv_head < layer.kv_heads; kv_head++)
      for (Index i = 0; i < tokens * group; i++) {
        if (i % TILE_ROWS == 0)
          tiles.push_back({batch.block_tables + s * batch.table_width, kv_head, 0, {}, {}, {}, {}});
        Queries& tile = tiles.back();
        Index r = tile.count++, end = batch.seq_lens[s] - tokens + i / group + 1;
        tile.token[r] = start + i / group, tile.head[r] = kv_head * group + i % group;
        tile.begin[r] = layer.window ? std::max<Index>(end - layer.window, 0) : 0;
        tile.end[r] = end;
      }
  }
  return tiles;
}

template <class T>
void attend(Index threads, const Attention& layer, const Batch& batch, float* qkv, T* data,
            float* out) {
  static thread_local Scratch<float> query_scratch, partial_scratch;
  Cache<T> cache{data, layer.kv_heads, layer.padded_dim()};
  Index dim = layer.head_dim, width = layer.qkv_width();
  Index row_floats = cache.dim + STATISTICS, span_floats = TILE_ROWS * row_floats;
  parallel_rows(threads, batch.tokens, width, [&](Index t) {
    admit(layer, cache, qkv + t * width, batch.positions[t], batch.slot_mapping[t]);
  });

  auto compute = [&](const Queries& tile, Index from, Index to, float* partials) {
    float* q = query_scratch.take(TILE_ROWS * cache.dim);
    for (Index r = 0; r < tile.count; r++) {
      const float* given = qkv + tile.token[r] * width + tile.head[r] * dim;
      for (Index d = 0; d < cache.dim; d += LANES)
        store(q + (d / BLOCK * tile.count + r) * BLOCK + d % BLOCK,
              load(given + d, dim - d) * layer.scale);
    }
    with_constant<TILE_ROWS>(tile.count, [&](auto size) {
      for (Index s = from; s < to; s++)
        attend_span<size>(cache, tile, q, tile.first_span() + s, partials + s * span_floats);
    });
  };
  auto conclude = [&](const Queries& tile, const float* partials) {
    for (Index r = 0; r < tile.count; r++)
      merge(layer, partials + r * row_floats, tile.spans(), span_floats,
            layer.sinks ? layer.sinks[tile.head[r]] : -INFINITY,
            out + (tile.token[r] * layer.heads + tile.head[r]) * dim);
  };

  std::vector<Queries> tiles = plan_tiles(layer, batch);
  Index count = tiles.size(), spans = 0;
  for (const Queries& tile : tiles) spans = std::max(spans, tile.spans());
  if (spans == 1 || count >= 8 * threads)
    return parallel(threads, count, [&](Index i) {
      float* partials = partial_scratch.take(spans * span_floats);
      compute(tiles[i], 0, tiles[i].spans(), partials);
      conclude(tiles[i], partials);
    });
  // Too few tiles to keep all threads busy, as when one long sequence decodes: share out spans.
  float* partials = partial_scratch.take(count * spans * span_floats);
  parallel(threads, count * spans, [&](Index task) {
    Index i = task % count, s = task / count;
    if (s < tiles[i].spans()) compute(tiles[i], s, s + 1, partials + i * spans * span_floats);
  });
  parallel(threads, count,
           [&](Index i) { conclude(tiles[i], partials + i * spans * span_floats); });
}
