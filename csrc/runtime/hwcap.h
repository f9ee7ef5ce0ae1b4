// ARM and POWER programs learn what the CPU can do from Linux, which lists only what it supports.
#pragma once

#include <string>
#include <vector>

namespace cb {

// The tuned variants that this CPU can run, best first. None on other architectures.
std::vector<std::string> hwcap_variants();

}  // namespace cb
