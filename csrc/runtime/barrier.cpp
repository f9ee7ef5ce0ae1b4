#include "runtime/barrier.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>

namespace cb {
namespace {

// Far longer than an op's usual imbalance, and shorter than a time slice lost to a neighbour.
constexpr std::chrono::microseconds kSpin{300};
constexpr int kLargestGroup = 8;
// A quarter of a small L2, and what is fetched between two looks at the barrier.
constexpr int64_t kMostFetched = 128 << 10, kFetchedAtOnce = 512;

bool spin_until_changed(const std::atomic<uint32_t>& word, uint32_t seen, Bytes wanted) {
  const auto changed = [&] { return word.load(std::memory_order_acquire) != seen; };
  for (int64_t done = 0; done < std::min(wanted.size, kMostFetched); done += 64) {
    if (done % kFetchedAtOnce == 0 && changed()) return true;
    __builtin_prefetch(wanted.data + done, 0, 2);
  }
  std::chrono::steady_clock::time_point deadline{};
  for (bool first = true;; first = false) {
    for (int i = 0; i < 128; ++i) {
      if (changed()) return true;
      relax();
    }
    const auto now = std::chrono::steady_clock::now();
    if (first) deadline = now + kSpin;
    if (now > deadline) return false;
  }
}

std::vector<int> number_groups(const std::vector<Place>& places) {
  std::vector<int> groups(places.size());
  for (size_t t = 1, first = 0; t < places.size(); ++t) {
    const bool joins = places[t].node == places[first].node &&
                       places[t].last_cache == places[first].last_cache &&
                       t - first < kLargestGroup;
    groups[t] = groups[first] + !joins;
    if (!joins) first = t;
  }
  return groups;
}

}  // namespace

Barrier::Barrier(const std::vector<Place>& places)
    : group_of_(number_groups(places)),
      groups_(group_of_.back() + 1),
      oversubscribed_(long(places.size()) > sysconf(_SC_NPROCESSORS_ONLN)) {
  for (int group : group_of_) ++groups_[group].expected;
  all_.expected = groups_.size();
}

bool Barrier::Counter::completes() {
  if (expected == 1) return true;
  if (arrived.fetch_add(1, std::memory_order_acq_rel) + 1 < expected) return false;
  arrived.store(0, std::memory_order_relaxed);
  return true;
}

std::optional<Barrier::Ticket> Barrier::arrive(int thread) {
  const Ticket ticket = generation_.load(std::memory_order_relaxed);
  if (ticket & 1) return {};
  if (!groups_[group_of_[thread]].completes() || !all_.completes()) return ticket;
  generation_.fetch_add(2);
  wake();
  return {};
}

void Barrier::wait(Ticket ticket, Bytes wanted) {
  if (!oversubscribed_ && spin_until_changed(generation_, ticket, wanted)) return;
  sleepers_.fetch_add(1);
  while (generation_.load() == ticket)
    syscall(SYS_futex, &generation_, FUTEX_WAIT_PRIVATE, ticket, nullptr, 0, 0);
  sleepers_.fetch_sub(1);
}

void Barrier::abandon() {
  generation_.fetch_or(1);
  wake();
}

void Barrier::wake() {
  if (sleepers_.load()) syscall(SYS_futex, &generation_, FUTEX_WAKE_PRIVATE, INT_MAX, 0, 0, 0);
}

}  // namespace cb
