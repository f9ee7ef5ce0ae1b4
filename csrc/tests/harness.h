// What the native tests are written with. They use no Python, so they run under qemu and the
// sanitizers, and no code of the kernels: every reference is a plain loop in double precision.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tests/array.h"

namespace cb::test {

// A static instance adds a test, which is run once for each variant.
struct Test {
  Test(const char* name, void (*body)());
};

const std::string& variant_under_test();

// Makes an op of the variant under test.
Op op(const std::string& kernel, const std::vector<Tensor>& tensors,
      const std::vector<int64_t>& ints = {}, const std::vector<double>& floats = {});

// Runs ops on three threads, or as many as --threads or `with_threads` says.
void run(std::vector<Op> ops);
inline void run(const Op& one) { run(std::vector<Op>{one}); }

// The threads are spread over two NUMA nodes.
void with_threads(int threads, const std::function<void()>& body);

// Names the case in any failure from here on.
void describe(const std::string& label, const std::vector<int64_t>& numbers = {});

void expect(bool holds, const char* claim);
void expect_near(double got, double wanted, double tolerance, int64_t index);
// Element i of `got`, allowing for the rounding to its dtype as well.
void expect_element(const Array& got, int64_t i, double wanted, double tolerance);
void expect_rejected(const Op& op, const std::string& complaint);

}  // namespace cb::test
