#include "runtime/team.h"

#include <omp.h>
#include <pthread.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>

namespace cb {
namespace {

// Grows and never shrinks. Its pages are committed by the thread that first uses them.
class Memory {
 public:
  void* reserve(int64_t bytes) {
    if (bytes > size_) {
      const int64_t size = round_up(bytes, 1 << 16);
      data_.reset(std::aligned_alloc(kCacheLine, size));
      size_ = data_ ? size : 0;
      if (!data_) throw std::bad_alloc();
    }
    return data_.get();
  }

 private:
  std::unique_ptr<void, decltype(&std::free)> data_{nullptr, &std::free};
  int64_t size_ = 0;
};

struct Member {
  // Phases alternate between the two, so one can be reset while the other is in use.
  alignas(kCacheLine) std::atomic<int64_t> cursors[2] = {};
  alignas(kCacheLine) Memory scratch;
  int node_begin = 0, node_end = 0;
};

}  // namespace

struct Team::State {
  explicit State(const std::vector<int>& nodes) : members(nodes.size()), barrier(nodes.size()) {
    const int size = nodes.size();
    for (int begin = 0, end = 0; begin < size; begin = end) {
      while (end < size && nodes[end] == nodes[begin]) ++end;
      for (int t = begin; t < end; ++t) members[t].node_begin = begin, members[t].node_end = end;
    }
  }

  std::vector<Member> members;
  Barrier barrier;
  Memory shared;
  std::atomic<const char*> failure{nullptr};
};

namespace {

std::mutex in_use;
std::unique_ptr<Team::State> current;

// A child must not inherit the lock from a thread that it does not have.
[[maybe_unused]] const int fork_guard =
    pthread_atfork([] { in_use.lock(); }, [] { in_use.unlock(); }, [] { in_use.unlock(); });

}  // namespace

Team::Team(State& state, int thread, int size, void* shared)
    : state_(state), thread_(thread), size_(size), shared_(shared) {}

void Team::configure(const std::vector<int>& nodes) {
  std::lock_guard lock(in_use);
  omp_set_dynamic(0);  // OMP_DYNAMIC would take the host's past load off the team, for good.
  current = std::make_unique<State>(nodes);
}

const char* Team::open(bool alone, int64_t shared_bytes, const std::function<void(Team&)>& body) {
  if (alone) {
    static thread_local State own({0});
    own.members[0].cursors[0].store(0, std::memory_order_relaxed);
    Team team(own, 0, 1, own.shared.reserve(shared_bytes));
    body(team);
    return own.failure.exchange(nullptr);
  }
  std::lock_guard lock(in_use);
  if (!current) current = std::make_unique<State>(std::vector<int>(omp_get_max_threads()));
  State& state = *current;
  void* shared = state.shared.reserve(shared_bytes);
  for (Member& member : state.members) member.cursors[0].store(0, std::memory_order_relaxed);
  // OpenMP may grant fewer threads than were asked for.
#pragma omp parallel num_threads(state.members.size())
  {
    Team team(state, omp_get_thread_num(), omp_get_num_threads(), shared);
    body(team);
  }
  return state.failure.exchange(nullptr);
}

void Team::barrier() {
  phase_ ^= 1;
  state_.members[thread_].cursors[phase_].store(0, std::memory_order_relaxed);
  state_.barrier.wait(thread_, size_);
}

void Team::fail(const char* message) {
  const char* none = nullptr;
  state_.failure.compare_exchange_strong(none, message);
}

void* Team::scratch_bytes(int64_t bytes) { return state_.members[thread_].scratch.reserve(bytes); }

int Team::neighbour(int k) const {
  const Member& self = state_.members[thread_];
  const int peers = std::min(self.node_end, size_) - self.node_begin;
  return k < peers ? self.node_begin + (thread_ - self.node_begin + k) % peers : -1;
}

int64_t Team::claim(int owner, int64_t limit) {
  std::atomic<int64_t>& cursor = state_.members[owner].cursors[phase_];
  if (cursor.load(std::memory_order_relaxed) >= limit) return -1;
  const int64_t claimed = cursor.fetch_add(1, std::memory_order_relaxed);
  return claimed < limit ? claimed : -1;
}

}  // namespace cb
