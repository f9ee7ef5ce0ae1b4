// Two ranks on one segment: the first has the team, and the second is a thread alone.
#include <numeric>
#include <thread>

#include "runtime/program.h"
#include "runtime/segment.h"
#include "tests/harness.h"

namespace cb::test {
namespace {

const Test collectives("two ranks sum, gather and pass on more than fits a slot", [] {
  constexpr int64_t kWidth = Segment::kSlotBytes / sizeof(float) + 37;
  Array memory(Dtype::u8, {Segment::bytes(2) + kCacheLine});
  std::fill_n(memory.data, memory.width(), 0);
  Tensor segment = memory;
  segment.data += -uintptr_t(segment.data) % kCacheLine, segment.shape[0] -= kCacheLine;

  const Array message(Dtype::u8, {999}), received(Dtype::u8, {999});
  std::iota(message.as<uint8_t>(), message.as<uint8_t>() + 999, 0);
  std::vector<Array> inputs, sums, wholes;
  std::vector<Program> programs;
  for (int64_t rank : {0, 1}) {
    inputs.push_back(Array::random(Dtype::bf16, {1, 1, kWidth}));
    sums.push_back(Array(Dtype::f32, {1, kWidth}));
    wholes.push_back(Array(Dtype::f32, {1, 2, kWidth}));
    programs.emplace_back(std::vector<Op>{
        op("reduce_ranks", {sums[rank], inputs[rank], segment}, {rank, 2}),
        op("gather_ranks", {wholes[rank], sums[rank], segment}, {rank, 2}),
        op(rank ? "receive" : "send", {rank ? received : message, segment}, {rank, 2, 1 - rank})});
  }
  std::thread second([&] { programs[1].run(0, Program::Threads::kCallerAlone); });
  programs[0].run(0);
  second.join();
  expect(received.same_bits(message), "the message is whole");
  expect(wholes[0].same_bits(wholes[1]), "both ranks have the same bits");
  for (int64_t i = 0; i < 2 * kWidth; ++i)
    expect_element(wholes[0], i, inputs[0][i % kWidth] + inputs[1][i % kWidth], 0);

  segment.data[0] = 1;
  expect_rejected(op("reduce_ranks", {sums[0], inputs[0], segment}, {0, 2}), "another rank");
});

}  // namespace
}  // namespace cb::test
