// The order of the Hopper GEMM's tickets. One that came before what it needs could hang the GPU.
#include "cuda/sorted/order.h"

#include <gtest/gtest.h>

#include <map>
#include <utility>

namespace octomoe::cuda::sorted {
namespace {

void expect_a_safe_order(const Schedule& schedule, int tiles) {
  SCOPED_TRACE(testing::Message() << tiles << " tiles, " << schedule.cluster_blocks << " blocks, "
                                  << schedule.band_items << " items in a band, "
                                  << schedule.combine_tickets << " combine tickets");
  const int gate_up = tickets_per_tile(schedule.gate_up_items, schedule.cluster_blocks);
  std::map<std::pair<Phase, int>, int> seen;
  int ticket = 0;
  for (Turn turn; (turn = turn_of(schedule, tiles, ticket)).phase != Phase::stop; ++ticket) {
    ASSERT_EQ(turn.index, (seen[{turn.phase, turn.band}]++));
    if (turn.phase == Phase::combine) {
      ASSERT_EQ((seen[{Phase::down, turn.band}]), schedule.down_tickets(tiles, turn.band));
    } else if (turn.phase == Phase::down) {
      // It may stand for any tile of its panel.
      const int tile = turn.index / tickets_per_tile(schedule.down_items, schedule.cluster_blocks);
      const int needed = schedule.bands > 1 ? tiles : std::min(tiles, tile + kSupertileTiles);
      ASSERT_GE((seen[{Phase::gate_up, 0}]), needed * gate_up);
    }
  }
  EXPECT_EQ((seen[{Phase::gate_up, 0}]), tiles * gate_up);
  for (int band = 0; band < schedule.bands; ++band) {
    EXPECT_EQ((seen[{Phase::down, band}]), schedule.down_tickets(tiles, band));
    EXPECT_EQ((seen[{Phase::combine, band}]),
              band + 1 < schedule.bands ? schedule.combine_tickets : 0);
  }
  for (int later = ticket; later < ticket + 1000; ++later) {
    ASSERT_EQ(turn_of(schedule, tiles, later).phase, Phase::stop);
  }
}

TEST(Order, EveryTicketComesOnceAndAfterWhatItNeeds) {
  constexpr int kDownItems = 7;
  for (const int tiles : {0, 1, 5, 96, 97, 301}) {
    for (const int blocks : {1, 2}) {
      for (const int band_items : {1, 2, 3, kDownItems}) {
        for (const int combines : {1, 11, 700}) {
          expect_a_safe_order({.cluster_blocks = blocks,
                               .gate_up_items = 3,
                               .down_items = kDownItems,
                               .down_span = 2,
                               .bands = core::ceil_div(kDownItems, band_items),
                               .band_items = band_items,
                               .combine_rows = 1,
                               .combine_tickets = combines,
                               .mixes_phases = band_items == kDownItems && combines > 1},
                              tiles);
        }
      }
    }
  }
}

}  // namespace
}  // namespace octomoe::cuda::sorted
