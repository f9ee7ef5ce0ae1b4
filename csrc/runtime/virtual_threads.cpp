#include "runtime/virtual_threads.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace cb {
namespace {

constexpr size_t kStackBytes = 512 << 10;
// The stacks start at different offsets, as they would not share the sets of one L1.
constexpr size_t kStagger = 64 * 13;

// More than cold caches add to a piece of work.
constexpr double kInterruptSeconds = 5e-6;

thread_local VirtualThreads* active = nullptr;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

uint64_t hash(uint64_t so_far, uint64_t more) {
  return ((so_far >> 29 ^ so_far) + more + 1) * 0x9e3779b97f4a7c15;
}

}  // namespace

VirtualThreads::VirtualThreads() {
  constexpr int kReadings = 100;
  overhead_ = 1;
  for (int round = 0; round < 10; ++round) {
    const double start = now();
    for (int i = 1; i < kReadings; ++i) now();
    overhead_ = std::min(overhead_, (now() - start) / kReadings);
  }
  active = this;
}

VirtualThreads::~VirtualThreads() {
  if (active == this) active = nullptr;
}

bool VirtualThreads::serve_this_thread() { return active; }

void VirtualThreads::run(int count, const std::function<void(int)>& body) {
  body_ = &body, count_ = count;
  for (int t = 0; t < count; ++t) {
    if (t == int(threads_.size())) threads_.push_back(std::make_unique<Thread>());
    Thread& thread = *threads_[t];
    thread.stack.resize(kStackBytes + t % 64 * kStagger);
    thread.finished = false;
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack.data();
    thread.context.uc_stack.ss_size = thread.stack.size();
    thread.context.uc_link = nullptr;
    makecontext(&thread.context, enter, 0);
    if (t > 0) ready_.push({0, t});
  }
  running_ = 0;
  VirtualThreads* const outer = std::exchange(active, this);
  swapcontext(&caller_, &threads_[0]->context);
  active = outer;
}

void VirtualThreads::enter() {
  VirtualThreads& self = *active;
  const int thread = self.running_;
  self.begin_piece(-1, thread);
  self.resumed_ = now();
  (*self.body_)(thread);
  self.threads_[thread]->finished = true;
  self.barrier();
}

void VirtualThreads::stop_clock() {
  const double spent = std::max(0., now() - resumed_ - overhead_);
  Thread& thread = *threads_[running_];
  double& least = least_seconds_.try_emplace(thread.piece, spent).first->second;
  least = std::min(least, spent);
  thread.clock += spent > least + kInterruptSeconds ? least : spent;
  thread.piece = hash(thread.piece, 0);  // Unless the turn wins another.
}

void VirtualThreads::begin_piece(int64_t kind, int64_t number) {
  threads_[running_]->piece = hash(hash(hash(0, phases_.size()), kind), number);
}

void VirtualThreads::take_turns() {
  stop_clock();
  ready_.push({threads_[running_]->clock, running_});
  pass_on();
}

void VirtualThreads::barrier() {
  stop_clock();
  if (ready_.empty()) end_phase();
  pass_on();
  begin_piece(-1, running_);
}

void VirtualThreads::end_phase() {
  for (int t = 0; t < count_; ++t) {
    const double spent = std::exchange(threads_[t]->clock, 0);
    phase_.work += spent;
    phase_.longest = std::max(phase_.longest, spent);
    if (!threads_[t]->finished) ready_.push({0, t});
  }
  phases_.push_back(phase_);
  phase_ = {phase_.name};  // A kernel with barriers of its own has several phases.
}

void VirtualThreads::pass_on() {
  ucontext_t* const own = &threads_[running_]->context;
  ucontext_t* next = &caller_;
  if (!ready_.empty()) {
    running_ = ready_.top().second;
    ready_.pop();
    next = &threads_[running_]->context;
  }
  if (next != own) swapcontext(own, next);
  resumed_ = now();
}

void VirtualThreads::name_phase(const char* name, bool on_one_thread) {
  phase_.name = name, phase_.on_one_thread = on_one_thread;
}

std::vector<VirtualThreads::Phase> VirtualThreads::take_phases() {
  return std::exchange(phases_, {});
}

}  // namespace cb
