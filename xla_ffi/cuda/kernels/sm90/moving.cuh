// Tiles that travel with their tangents, so that the walks serve the kernels that take a direction too.
#pragma once

#include "sm90/tile.cuh"

namespace jaxflash::cuda {

inline constexpr bool kDotsMove = kQueriesMove || kKeysMove;

template <typename T, bool kHasTangent>
struct Moving : T {
  static constexpr bool kMoves = false;
  static constexpr int kLoadedSlabs = T::kSlabs;

  // Only named where it is not used.
  DEVICE const T& tangent() const { return *this; }
};

template <typename T>
struct Moving<T, true> : T {
  static constexpr bool kMoves = true;
  static constexpr int kLoadedSlabs = 2 * T::kSlabs;
  T second;

  DEVICE const T& tangent() const { return second; }

  DEVICE void load(const OperandMap& map, Coordinates at, Barrier& done) {
    T::load(map, at, done);
    second.load(map.tangent, at, done);
  }

  DEVICE static void prefetch(const OperandMap& map, Coordinates at) {
    T::prefetch(map, at);
    T::prefetch(map.tangent, at);
  }
};

// result = the tangent of rows x transpose(columns), or with kAdd result += that.
template <bool kAdd = false, typename Rows, bool kInRegisters, typename Columns>
DEVICE void multiply_moving(float (&result)[Columns::kRows / 2], const Stationary<Rows, kInRegisters>& rows,
                            const Columns& columns) {
  constexpr bool kRowsMove = Rows::kMoves;
  if constexpr (kRowsMove) multiply_by_transpose<kAdd>(result, rows.tile.tangent(), rows.first_row, columns);
  if constexpr (Columns::kMoves) rows.template times_transpose<kAdd || kRowsMove>(result, columns.tangent());
}

}  // namespace jaxflash::cuda
