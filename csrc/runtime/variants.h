// The kernels are built once per instruction set, each into a library of its own. Code for an
// instruction set that this CPU lacks is therefore never even loaded.
#pragma once

#include <string>
#include <vector>

#include "runtime/op.h"

namespace cb {

// The variants that were built and that this CPU can run, best first.
CB_EXPORT std::vector<std::string> usable_variants();

// Loads the variant if need be. Throws std::invalid_argument if it, or the kernel, is not there.
CB_EXPORT const Kernel& find_kernel(const std::string& variant, const std::string& name);

}  // namespace cb
