// The tiles of a portable kernel, as jaxflash/backends/cuda/sm80_tiles.py chose them.
#pragma once

#include "cuda/families.h"
#include "cuda/kernels/sm80/arguments.h"

namespace jaxflash::cuda::sm80 {

struct Tiles {
  int64_t queries, keys;
  int64_t wave;  // blocks that the device runs at once
  int shared_bytes;

  Tiles(const Launcher& launcher, const std::string& role)
      : queries(launcher.Setting(role + "_queries")),
        keys(launcher.Setting(role + "_keys")),
        wave(launcher.Setting(role + "_resident") * launcher.multiprocessors()),
        shared_bytes(launcher.Setting(role + "_shared")) {}

  // How many blocks hold the query rows of one KV head.
  int64_t RowBlocks(const Params& p) const { return CeilDiv(int64_t{p.queries} * p.group, queries); }
};

}  // namespace jaxflash::cuda::sm80
