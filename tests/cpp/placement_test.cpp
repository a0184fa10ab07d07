// The order of the Hopper GEMM's work items, which is plain arithmetic and needs no GPU.
#include "cuda/sorted/placement.h"

#include <gtest/gtest.h>

#include <map>
#include <utility>

namespace octomoe::cuda::sorted {
namespace {

void expect_every_item_once(int tiles, int columns, int blocks) {
  SCOPED_TRACE(testing::Message() << tiles << " tiles, " << columns << " columns, " << blocks
                                  << " blocks");
  std::map<std::pair<int, int>, int> visits;
  std::map<int, bool> lone;
  for (int ticket = 0; ticket < tiles * tickets_per_tile(columns, blocks); ++ticket) {
    const Placement first = place(ticket, tiles, columns, blocks, 0);
    for (int rank = 0; rank < blocks; ++rank) {
      const Placement at = place(ticket, tiles, columns, blocks, rank);
      ASSERT_EQ(at.shared, first.shared);
      ASSERT_TRUE(at.shared ? at.column == first.column : at.column < columns);
      ASSERT_EQ(lone.emplace(at.tile, at.lone).first->second, at.lone);
      if (at.column < columns) ++visits[{at.tile, at.column}];
    }
  }
  ASSERT_EQ(visits.size(), tiles * columns);
  for (const auto& [item, count] : visits) {
    const auto [tile, column] = item;
    ASSERT_LT(tile, tiles);
    // Down must know this without looking at gate/up's placement.
    ASSERT_EQ(lone[tile], blocks == 2 && tiles % 2 == 1 && tile == tiles - 1);
    ASSERT_EQ(count, lone[tile] && columns % 2 == 1 && column == columns - 1 ? 2 : 1);
  }
}

TEST(Placement, TicketsCoverEveryItemOnce) {
  for (int tiles = 1; tiles <= 4 * kSupertileTiles + 1; ++tiles) {
    for (const int columns : {1, 2, 3, 7, 16}) {
      for (const int blocks : {1, 2}) expect_every_item_once(tiles, columns, blocks);
    }
  }
}

}  // namespace
}  // namespace octomoe::cuda::sorted
