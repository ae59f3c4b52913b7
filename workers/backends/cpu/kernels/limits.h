// Loops that only read, or only multiply: the limits that `baton bench` holds the engine against.
#pragma once
#include "pool.h"

// Returns how many bytes it read.
inline Index read_only(Index threads, const uint8_t* data, Index bytes) {
  constexpr Index WAYS = 8, PIECE = 1 << 17;
  parallel(threads, bytes / (WAYS * PIECE), [&](Index task) {
    Words seen{};
    for (Index at = 0; at < PIECE; at += 64)  // one load brings in a whole cache line
      UNROLL for (Index way = 0; way < WAYS; way++)
        seen |= load<Words>(data + (task * WAYS + way) * PIECE + at);
    [[maybe_unused]] volatile Words kept = seen;
  });
  return bytes - bytes % (WAYS * PIECE);
}

// Returns how many float32 operations it did.
inline Index multiply_only(Index threads) {
  constexpr Index CHAINS = 2 * TILE_ROWS, STEPS = 1 << 18;
  parallel(threads, 64 * threads, [&](Index task) {
    Floats sums[CHAINS], x = splat(1.f / (task + 2));
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = splat(i);
    for (Index step = 0; step < STEPS; step++)
      UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = mul_add(sums[i], x, x);
    UNROLL for (int i = 0; i < CHAINS; i++) x += sums[i];
    [[maybe_unused]] volatile Floats kept = x;
  });
  return 64 * threads * STEPS * CHAINS * LANES * 2;
}
