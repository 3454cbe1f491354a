#pragma once

#include "kernels/kv_cache.h"
#include "kernels/rowwise.h"

/// The kernels that prepare queries and fill the KV cache. `rows` bounds the batch's.
namespace lockstep::gpu {

struct Angles {
  const DeviceBatch* batch = nullptr;
  const float* frequencies = nullptr;
  float scale = 1;
  Matrix out;
};

void compute_angles(Driver& driver, const Angles& angles, int rows);

/// op::RotaryKvWrite
struct KvWrite {
  const DeviceBatch* batch = nullptr;
  KvView cache;
  bool is_paged = true;  ///< If not, the rows fill the cache's blocks in order.
  ColumnView queries;    ///< The columns of each head lie together.
  ColumnView keys;
  ColumnView values;
  Matrix angles;  ///< As wide as the part of a head that turns, which may be none.
  HeadNorm query_norm;
  HeadNorm key_norm;
  Matrix out;
};

void write_kv(Driver& driver, const KvWrite& write, int rows);

/// The first part of op::LatentAttention: it writes the cache, and takes each query apart.
struct LatentWrite {
  const DeviceBatch* batch = nullptr;
  KvView cache;
  Matrix queries;
  Matrix keys;
  Matrix angles;
  HeadNorm latent_norm;
  int heads = 0;
  int plain_dim = 0;
  bool rotates_neighbours = true;
  Matrix plain;     ///< The plain parts, each head's padded.
  Matrix absorbed;  ///< Heads like the cache's rows, of which it fills the rotated ends.
};

void write_latent(Driver& driver, const LatentWrite& write, int rows);

}  // namespace lockstep::gpu
