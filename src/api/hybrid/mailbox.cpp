#include "api/hybrid/mailbox.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <new>
#include <vector>

namespace octomoe::api {
namespace {

constexpr std::size_t kLeastBytes = std::size_t{64} << 10U;

struct Entry {
  Mailbox::Lane lane;
  Mailbox mailbox;
  std::weak_ptr<const Mailbox> users{};

  /// An eager call's last kernel may still be reading it, so that one stays with its stream.
  [[nodiscard]] bool serves(const Mailbox::Lane& other) const {
    if (lane == other) return lane.is_captured || users.expired();
    return lane.is_captured && other.is_captured && lane.device == other.device && users.expired();
  }

  std::shared_ptr<const Mailbox> take(const Mailbox::Lane& other) {
    lane = other;
    std::shared_ptr<const Mailbox> taken = users.lock();
    if (!taken) users = taken = std::make_shared<const Mailbox>(mailbox);
    return taken;
  }
};

struct Pool {
  std::mutex mutex;
  std::vector<Entry> entries;  ///< The smallest first.
};

}  // namespace

std::shared_ptr<const Mailbox> mailbox_for(const Mailbox::Lane& lane, std::size_t bytes,
                                           const core::Link& link) {
  static Pool& pool = *new Pool;  // It outlives the graphs that a program still has at its exit.
  {
    const std::scoped_lock lock(pool.mutex);
    for (Entry& entry : pool.entries) {
      if (entry.mailbox.bytes >= bytes && entry.serves(lane)) return entry.take(lane);
    }
  }
  const std::size_t size = std::bit_ceil(std::max(bytes + sizeof(core::Signals), kLeastBytes));
  std::byte* memory = link.allocate(size, lane.device);
  const Mailbox mailbox{new (memory) core::Signals{}, memory + sizeof(core::Signals),
                        size - sizeof(core::Signals)};
  const std::scoped_lock lock(pool.mutex);
  const auto place = std::ranges::upper_bound(
      pool.entries, mailbox.bytes, {}, [](const Entry& entry) { return entry.mailbox.bytes; });
  return pool.entries.insert(place, {lane, mailbox})->take(lane);
}

}  // namespace octomoe::api
