// native_tests [--threads N] [VARIANT...] tests those variants, or all usable ones.
// native_tests --list only names them.
#include "tests/harness.h"

#include <cmath>
#include <cstdio>
#include <map>
#include <sstream>
#include <stdexcept>

#include "runtime/program.h"
#include "runtime/team.h"
#include "runtime/variants.h"

namespace cb::test {
namespace {

int usual_threads = 3;

std::string variant, current_case;

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

void use_threads(int threads) {
  std::vector<Place> places;
  for (int t = 0; t < threads; ++t) places.push_back({t >= (threads + 1) / 2, t / 6});
  Team::configure(places);
}

bool passes() {
  size_t passed = 0;
  for (const auto& [name, body] : tests()) {
    current_case.clear();
    use_threads(usual_threads);
    reseed();
    try {
      body();
      ++passed;
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s (%s): %s\n", variant.c_str(), name.c_str(), current_case.c_str(),
                  error.what());
    }
  }
  std::printf("%s: %zu of %zu tests passed\n", variant.c_str(), passed, tests().size());
  return passed == tests().size();
}

}  // namespace

Test::Test(const char* name, void (*body)()) { tests().emplace(name, body); }

const std::string& variant_under_test() { return variant; }

Op op(const std::string& kernel, const std::vector<Tensor>& tensors,
      const std::vector<int64_t>& ints, const std::vector<double>& floats) {
  Op made;
  made.kernel = &find_kernel(variant, kernel);
  std::copy(tensors.begin(), tensors.end(), made.tensors.begin());
  std::copy(ints.begin(), ints.end(), made.ints.begin());
  std::copy(floats.begin(), floats.end(), made.floats.begin());
  return made;
}

void run(std::vector<Op> ops) { Program(std::move(ops)).run(0); }

void with_threads(int threads, const std::function<void()>& body) {
  use_threads(threads);
  body();
  use_threads(usual_threads);
}

void describe(const std::string& label, const std::vector<int64_t>& numbers) {
  current_case = label;
  for (int64_t number : numbers) current_case += " " + std::to_string(number);
}

void expect(bool holds, const char* claim) {
  if (!holds) throw std::runtime_error(std::string("it is not so that ") + claim);
}

void expect_near(double got, double wanted, double tolerance, int64_t index) {
  const bool near = std::isfinite(wanted) && std::abs(got - wanted) <= tolerance;
  if (near || got == wanted || (std::isnan(got) && std::isnan(wanted))) return;
  std::ostringstream text;
  text.precision(9);
  text << "element " << index << " is " << got << ", not within " << tolerance << " of " << wanted;
  throw std::runtime_error(text.str());
}

void expect_element(const Array& got, int64_t i, double wanted, double tolerance) {
  expect_near(got[i], wanted, tolerance + rounding_error(got.dtype, wanted), i);
}

void expect_rejected(const Op& op, const std::string& complaint) {
  try {
    run(op);
  } catch (const std::invalid_argument& error) {
    if (std::string(error.what()).find(complaint) != std::string::npos) return;
    throw;
  }
  throw std::runtime_error("nothing complained of: " + complaint);
}

}  // namespace cb::test

int main(int count, char** arguments) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::vector<std::string> names(arguments + 1, arguments + count);
  if (names == std::vector<std::string>{"--list"}) {
    std::string line;
    for (const std::string& name : cb::usable_variants()) line += (line.empty() ? "" : " ") + name;
    return std::puts(line.c_str()) < 0;
  }
  if (names.size() >= 2 && names[0] == "--threads") {
    cb::test::usual_threads = std::stoi(names[1]);
    names.erase(names.begin(), names.begin() + 2);
  }
  if (names.empty()) names = cb::usable_variants();
  bool passed = !names.empty();
  for (const std::string& name : names) {
    cb::test::variant = name;
    passed &= cb::test::passes();
  }
  return !passed;
}
