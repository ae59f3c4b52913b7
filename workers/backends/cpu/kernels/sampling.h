// The sampler's ops on one row of logits. None sorts the whole row.
#pragma once
#include <functional>

#include "pool.h"

// Orders tokens as one integer: by value, and among equals the lower id is the larger.
using Rank = uint64_t;

INLINE Rank rank_of(float value, Index id) {
  value += 0.f;  // -0 ties with +0
  uint32_t bits = load<uint32_t>(&value);
  return Rank(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | uint32_t(~id);
}

INLINE Index id_of(Rank rank) { return uint32_t(~rank); }

inline float row_max(const float* x, Index width) {
  Floats most = splat(-INFINITY);
  for (Index i = 0; i < width; i += LANES) most = larger(load(x + i, width - i, -INFINITY), most);
  return max_lanes(most);
}

constexpr Index RUN = 128;  // tokens whose weights are summed in float; runs are summed in double

// The sum of e^(x - max) over the run that starts at `first`, leaving each term in `weights`.
INLINE double weigh_run(const float* x, Index first, Index width, float max, float* weights) {
  Floats sum{};
  for (Index i = 0; i < RUN; i += LANES) {
    Floats weight = exponential(load(x + first + i, width - first - i, -INFINITY) - max);
    store(weights + i, weight);
    sum += weight;
  }
  return sum_lanes(sum);
}

inline void log_softmax(const float* x, Index width, float* out) {
  float max = row_max(x, width), weights[RUN];
  double sum = 0;
  for (Index i = 0; i < width; i += RUN) sum += weigh_run(x, i, width, max, weights);
  float shift = std::log(sum);
  for (Index i = 0; i < width; i += LANES)
    store(out + i, load(x + i, width - i) - max - shift, width - i);
}

// The k best, with the worst of them last. Only what beats the k-th best so far is collected.
inline std::vector<Rank> select_best(const float* x, Index width, Index k) {
  std::vector<Rank> best;
  auto prune = [&] {
    std::nth_element(best.begin(), best.begin() + k - 1, best.end(), std::greater<>());
    best.resize(k);
    return x[id_of(best.back())];
  };
  for (Index i = 0; i < k; i++) best.push_back(rank_of(x[i], i));
  float bar = prune();
  for (Index first = k; first < width; first += RUN) {
    Index end = std::min(width, first + RUN);
    if (row_max(x + first, end - first) <= bar) continue;
    for (Index i = first; i < end; i++)
      if (x[i] > bar) best.push_back(rank_of(x[i], i));
    if (Index(best.size()) >= 2 * k) bar = prune();
  }
  prune();
  return best;
}

inline void top(const float* x, Index width, Index k, int64_t* ids) {
  std::vector<Rank> best = select_best(x, width, k);
  std::sort(best.begin(), best.end(), std::greater<>());
  std::transform(best.begin(), best.end(), ids, id_of);
}

inline void drop_below(float* x, Index count, float bar) {
  for (Index i = 0; i < count; i += LANES) {
    Floats v = load(x + i, count - i);
    store(x + i, v < bar ? splat(-INFINITY) : v, count - i);
  }
}

inline void drop_after(float* x, Index width, Index last) {
  drop_below(x, last, x[last]);
  drop_below(x + last + 1, width - last - 1, std::nextafter(x[last], INFINITY));
}

// The last token that top_p keeps. Weights are binned by distance from the best logit, and only
// the bin in which their sum reaches p is sorted.
inline Index nucleus_end(const float* x, Index width, float max, float p) {
  constexpr Index BINS = 1024, BINS_PER_NAT = 32;
  static thread_local Scratch<float> weight_scratch;
  static thread_local Scratch<int32_t> bin_scratch;
  float* weights = weight_scratch.take(round_up(width, RUN));
  int32_t* bins = bin_scratch.take(round_up(width, RUN));
  double mass[BINS] = {}, total = 0, sum = 0;
  for (Index i = 0; i < width; i += RUN) weigh_run(x, i, width, max, weights + i);
  for (Index i = 0; i < width; i += LANES) {
    Floats distance = (max - load(x + i, width - i)) * float(BINS_PER_NAT);
    store(bins + i, nearest(smaller(distance, splat(BINS - 1))));
  }
  for (Index i = 0; i < width; i++)
    if (weights[i] > 0) mass[bins[i]] += weights[i];
  for (double m : mass) total += m;
  Index bin = 0, last = 0;
  while (bin < BINS - 1 && sum + mass[bin] < p * total) sum += mass[bin++];
  std::vector<Rank> border;
  for (Index i = 0; i < width; i++)
    if (bins[i] == bin) border.push_back(rank_of(x[i], i));
  std::sort(border.begin(), border.end(), std::greater<>());
  for (Rank rank : border)
    if ((sum += weights[last = id_of(rank)]) >= p * total) break;
  return last;
}

inline void truncate_row(float* x, Index width, float min_p, Index top_k, float top_p) {
  float max = row_max(x, width);
  if (!std::isfinite(max)) return;
  if (min_p > 0) drop_below(x, width, max + std::log(min_p));
  if (top_k > 0 && top_k < width) drop_after(x, width, id_of(select_best(x, width, top_k).back()));
  if (top_p < 1) drop_after(x, width, nucleus_end(x, width, max, top_p));
}

inline Index draw(const float* x, Index width, float uniform) {
  float max = row_max(x, width), weights[RUN];
  std::vector<double> before{0};  // the weight before each run, and lastly of all
  for (Index i = 0; i < width; i += RUN)
    before.push_back(before.back() + weigh_run(x, i, width, max, weights));
  double target = uniform * before.back();
  Index run = std::upper_bound(before.begin() + 1, before.end() - 1, target) - before.begin() - 1;
  weigh_run(x, run * RUN, width, max, weights);
  double sum = before[run];
  Index drawn = 0;  // if rounding leaves the run short of the target, its last possible token
  for (Index i = 0; i < RUN && sum <= target; i++)
    if (weights[i] > 0) sum += weights[i], drawn = run * RUN + i;
  return drawn;
}
