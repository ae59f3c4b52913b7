"""The actors that own models: scheduler, KV cache, sampler, models and backends."""
