#include "runtime/team.h"

#include <omp.h>
#include <pthread.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <stdexcept>

#include "runtime/row_tasks.h"

namespace cb {
namespace {

// Looking at a cursor costs a cache miss, so a thread helps only a few others.
constexpr int kHelped = 7;
constexpr int64_t kExhausted = INT64_MAX / 2;
constexpr char kOutOfMemory[] = "out of memory";

// Grows and never shrinks. Its pages are committed by the thread that first uses them.
class Memory {
 public:
  char* reserve(int64_t bytes) {
    if (bytes > size_) {
      const int64_t size = round_up(bytes, 1 << 16);
      data_.reset(std::aligned_alloc(kCacheLine, size));
      size_ = data_ ? size : 0;
      if (!data_) throw std::bad_alloc();
    }
    return data();
  }
  char* data() const { return static_cast<char*>(data_.get()); }

 private:
  std::unique_ptr<void, decltype(&std::free)> data_{nullptr, &std::free};
  int64_t size_ = 0;
};

struct alignas(kCacheLine) Scratch {
  Memory of_kernel, of_epilogue;
};

// It is 0 between phases.
struct alignas(kCacheLine) Counter {
  std::atomic<int64_t> value{0};
};

struct Member {
  // Phases alternate between two banks, so one can be reset while the other is in use.
  alignas(kCacheLine) std::atomic<int64_t> cursors[2][Team::kMostOps] = {};
  alignas(kCacheLine) Range node = {};
};

struct Abandoned {};

}  // namespace

// Every so manyth thread of the team.
struct Team::Crew {
  Crew(const std::vector<Place>& places, int stride)
      : stride(stride), members(places.size()), barrier(places) {
    const int size = places.size();
    for (int begin = 0, end = 0; begin < size; begin = end) {
      while (end < size && places[end].node == places[begin].node) ++end;
      for (int t = begin; t < end; ++t) members[t].node = {begin, end};
    }
  }

  int stride;
  int bank = 0;  // Whose cursors are 0 between regions.
  std::vector<Member> members;
  Barrier barrier;
};

struct Team::State {
  State(const std::vector<Place>& places, VirtualThreads* stand_ins)
      : places(places), stand_ins(stand_ins), scratch(places.size()) {}

  // The smallest that has so many threads, among those whose stride is a power of two.
  Crew& crew_of(int threads) {
    size_t level = 0;
    while (places.size() > 1u << level && ceil_div(places.size(), 2 << level) >= threads) ++level;
    if (crews.size() <= level) crews.resize(level + 1);
    if (!crews[level]) {
      std::vector<Place> chosen;
      for (size_t t = 0; t < places.size(); t += 1 << level) chosen.push_back(places[t]);
      crews[level] = std::make_unique<Crew>(chosen, 1 << level);
    }
    return *crews[level];
  }

  void work(Crew& crew, int thread, const std::function<void(Team&)>& body) {
    Team team(*this, crew, thread);
    try {
      body(team);
    } catch (const Abandoned&) {
    } catch (const std::bad_alloc&) {
      team.fail(kOutOfMemory);
    }
    team.turn_cursors();
    if (thread == 0) next_bank = team.bank_;
  }

  // Returns how many threads OpenMP grants. If that is not all, none of them works.
  size_t work_in_parallel(Crew& crew, const std::function<void(Team&)>& body);

  // The same, once everything is ready for them.
  size_t run(const Needs& needs, const std::function<void(Team&)>& body) {
    Crew& crew = crew_of(needs.threads);
    shared.reserve(needs.shared_bytes);
    if (needs.counters > int64_t(counters.size())) counters = std::vector<Counter>(needs.counters);
    if (stand_ins) {
      stand_ins->run(crew.members.size(), [&](int thread) { work(crew, thread, body); });
    } else if (places.size() == 1) {
      work(crew, 0, body);
    } else if (const size_t granted = work_in_parallel(crew, body); granted < places.size()) {
      return granted;
    }
    crew.bank = next_bank;
    if (const char* message = failure.exchange(nullptr)) {
      crews.clear();
      counters.clear();
      if (message == kOutOfMemory) throw std::bad_alloc();
      throw std::invalid_argument(message);
    }
    return places.size();
  }

  const std::vector<Place> places;
  VirtualThreads* const stand_ins;
  std::vector<std::unique_ptr<Crew>> crews;
  std::vector<Scratch> scratch;
  std::vector<Counter> counters;
  Memory shared;
  int next_bank = 0;
  std::atomic<const char*> failure{nullptr};
};

namespace {

std::mutex in_use;
std::unique_ptr<Team::State> current;
std::atomic<int> current_size{0};

// A child must not inherit the lock from a thread that it does not have.
[[maybe_unused]] const int fork_guard =
    pthread_atfork([] { in_use.lock(); }, [] { in_use.unlock(); }, [] { in_use.unlock(); });

void replace_state(const std::vector<Place>& places, VirtualThreads* stand_ins) {
  current = std::make_unique<Team::State>(places, stand_ins);
  current_size = places.size();
}

// ThreadSanitizer cannot see into OpenMP. So the threads get their job, and hand it back, through
// atomics of our own.
struct Job {
  Team::State& state;
  Team::Crew& crew;
  const std::function<void(Team&)>& body;
  size_t granted;
};
std::atomic<Job*> job;

void do_job() {
  Job& own = *job.load(std::memory_order_acquire);
  const size_t granted = omp_get_num_threads();
  const int thread = omp_get_thread_num();
  if (thread == 0) own.granted = granted;
  if (granted == own.state.places.size() && thread % own.crew.stride == 0)
    own.state.work(own.crew, thread / own.crew.stride, own.body);
#ifdef __SANITIZE_THREAD__
  job.exchange(&own, std::memory_order_acq_rel);
#endif
}

}  // namespace

size_t Team::State::work_in_parallel(Crew& crew, const std::function<void(Team&)>& body) {
  Job own{*this, crew, body, 0};
  job.store(&own, std::memory_order_release);
  omp_set_dynamic(0);  // OMP_DYNAMIC would take the host's past load off the team, for good.
  // All threads come even for a small crew: libgomp would end those that a region leaves out.
#pragma omp parallel num_threads(places.size())
  do_job();
  return job.load(std::memory_order_acquire)->granted;
}

Team::Team(State& state, Crew& crew, int thread)
    : state_(state),
      crew_(crew),
      thread_(thread),
      size_(crew.members.size()),
      shared_(state.shared.data()),
      stand_ins_(state.stand_ins),
      bank_(crew.bank) {}

void Team::configure(const std::vector<Place>& places, VirtualThreads* stand_ins) {
  std::lock_guard lock(in_use);
  replace_state(places, stand_ins);
}

int Team::configured_size() {
  const int size = current_size;
  return size ? size : omp_get_max_threads();
}

void Team::open(const Needs& needs, const std::function<void(Team&)>& body) {
  if (needs.threads == 1 && !VirtualThreads::serve_this_thread()) {
    static thread_local State alone({Place{}}, nullptr);
    alone.run(needs, body);
    return;
  }
  std::lock_guard lock(in_use);
  if (!current) replace_state(std::vector<Place>(omp_get_max_threads()), nullptr);
  // Under OMP_THREAD_LIMIT, the team shrinks to what it is granted.
  for (size_t granted; (granted = current->run(needs, body)) < current->places.size();)
    replace_state({current->places.begin(), current->places.begin() + granted}, nullptr);
}

Range Team::node() const { return crew_.members[thread_].node; }

void Team::turn_cursors() {
  bank_ ^= 1, cursor_ = 0;
  for (auto& cursor : crew_.members[thread_].cursors[bank_])
    cursor.store(0, std::memory_order_relaxed);
}

void Team::barrier(const Op* next) {
  turn_cursors();
  if (stand_ins_) {
    stand_ins_->barrier();
  } else if (const auto ticket = size_ > 1 ? crew_.barrier.arrive(thread_) : std::nullopt) {
    const bool fetches = next && next->kernel->first_reads;
    crew_.barrier.wait(*ticket, fetches ? next->kernel->first_reads(*next, *this) : Bytes{});
  }
  if (crew_.barrier.abandoned()) throw Abandoned();
}

void Team::fail(const char* message) {
  const char* none = nullptr;
  state_.failure.compare_exchange_strong(none, message);
  crew_.barrier.abandon();
}

void* Team::scratch_bytes(int64_t bytes) {
  Scratch& own = state_.scratch[thread_ * crew_.stride];
  return (in_epilogue_ ? own.of_epilogue : own.of_kernel).reserve(bytes);
}

bool Team::completes(int64_t counter, int64_t amount, int64_t total) {
  if (amount == total) return true;
  if (stand_ins_) stand_ins_->take_turns();
  std::atomic<int64_t>& value = state_.counters[counter].value;
  if (value.fetch_add(amount, std::memory_order_acq_rel) + amount < total) return false;
  value.store(0, std::memory_order_relaxed);
  if (stand_ins_) stand_ins_->begin_piece(-2, counter);
  return true;
}

void Team::begin_epilogue(const RowTasks* epilogue) {
  epilogue_ = epilogue;
  in_epilogue_ = true;
  if (epilogue) epilogue->begin(*this);
  in_epilogue_ = false;
}

void Team::announce(Bytes written) {
  in_epilogue_ = true;
  epilogue_->arrive(written, *this);
  in_epilogue_ = false;
}

int Team::next_owner(int& turn) const {
  const Range peers = node();
  while (turn < std::min<int64_t>(peers.size(), kHelped + 1)) {
    int owner = thread_ + turn++;
    if (owner >= peers.end) owner -= peers.size();
    if (crew_.members[owner].cursors[bank_][cursor_].load(std::memory_order_relaxed) < kExhausted)
      return owner;
  }
  return -1;
}

int64_t Team::claim(int owner, int64_t limit) {
  if (stand_ins_) stand_ins_->take_turns();
  std::atomic<int64_t>& cursor = crew_.members[owner].cursors[bank_][cursor_];
  if (cursor.load(std::memory_order_relaxed) >= kExhausted) return -1;
  const int64_t claimed = cursor.fetch_add(1, std::memory_order_relaxed);
  if (claimed + 1 >= limit) cursor.store(kExhausted, std::memory_order_relaxed);
  if (claimed >= limit) return -1;
  if (stand_ins_) stand_ins_->begin_piece(owner * kMostOps + cursor_, claimed);
  return claimed;
}

}  // namespace cb
