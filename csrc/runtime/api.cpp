// The C interface that kernels/library.py loads. A function that can fail returns its error
// message, valid until the thread's next call, or null.
#include <omp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <exception>
#include <memory>

#include "runtime/program.h"
#include "runtime/self_check.h"
#include "runtime/team.h"
#include "runtime/variants.h"

namespace {

using Threads = cb::Program::Threads;

thread_local std::string text;
std::unique_ptr<cb::VirtualThreads> stand_ins;

template <class Body>
const char* guarded(Body&& body) {
  try {
    body();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory: the kernels could not allocate their working memory";
  } catch (const std::exception& error) {
    return (text = error.what()).c_str();
  }
}

}  // namespace

extern "C" {

CB_EXPORT const char* cb_variants() {
  text.clear();
  for (const std::string& name : cb::usable_variants()) text += name + " ";
  return text.c_str();
}

CB_EXPORT const char* cb_self_check(const char* variant) {
  return guarded([&] { cb::self_check(variant); });
}

// Fills in the kernel's word for programs, its `writes` and its `row_tensors`.
CB_EXPORT const char* cb_kernel(const char* variant, const char* name, int64_t* info) {
  return guarded([&] {
    const cb::Kernel& kernel = cb::find_kernel(variant, name);
    info[0] = reinterpret_cast<int64_t>(&kernel);
    info[1] = kernel.writes;
    info[2] = kernel.row_tensors;
  });
}

CB_EXPORT const char* cb_launch(const int64_t* words, int64_t count, int alone) {
  const auto threads = alone ? Threads::kCallerAlone : Threads::kAll;
  return guarded([&] { cb::Program(words, nullptr, count).run(0, threads); });
}

CB_EXPORT cb::Program* cb_program_new(const int64_t* base, const int64_t* slope, int64_t count) {
  return new cb::Program(base, slope, count);
}

CB_EXPORT const char* cb_program_run(cb::Program* program, int64_t tokens, double* seconds) {
  return guarded([&] { program->run(tokens, Threads::kAsManyAsPay, seconds); });
}

CB_EXPORT void cb_program_free(cb::Program* program) { delete program; }

CB_EXPORT void cb_team_configure(const cb::Place* places, int threads, int are_virtual) {
  auto made = are_virtual ? std::make_unique<cb::VirtualThreads>() : nullptr;
  cb::Team::configure({places, places + threads}, made.get());
  stand_ins = std::move(made);
}

// The phases that virtual threads have run since the last call, a line for each.
CB_EXPORT const char* cb_team_phases() {
  text.clear();
  if (!stand_ins) return text.c_str();
  for (const auto& phase : stand_ins->take_phases()) {
    text += phase.name;
    for (int64_t number :
         {int64_t(phase.on_one_thread), int64_t(phase.work * 1e9), int64_t(phase.longest * 1e9)})
      text += " " + std::to_string(number);
    for (int64_t bytes : phase.bytes) text += " " + std::to_string(bytes);
    text += "\n";
  }
  return text.c_str();
}

// Writes up to `room` thread ids and returns the team's size.
CB_EXPORT int cb_team_thread_ids(int* ids, int room) {
  int size = 0;
  cb::Team::open({}, [&](cb::Team& team) {
    if (team.thread() == 0) size = team.size();
    if (team.thread() < room) ids[team.thread()] = syscall(SYS_gettid);
  });
  return size;
}

// libgomp ends its threads on either kind of pause. Intel's runtime survives a fork by itself, and
// a soft pause leaves it usable.
CB_EXPORT void cb_team_release() { omp_pause_resource_all(omp_pause_soft); }
}
