#include "runtime/variants.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>

#include "runtime/cpuid.h"
#include "runtime/hwcap.h"

namespace cb {
namespace {

using Kernels = std::map<std::string, Kernel>;

Kernels* loading = nullptr;

std::vector<std::string> supported_by_cpu() {
  std::vector<std::string> names = cpuid_variants();
  if (names.empty()) names = hwcap_variants();
  names.push_back("generic");
  return names;
}

std::string library_of(const std::string& variant) {
  Dl_info self;
  dladdr(&loading, &self);
  const std::string path = self.dli_fname;
  return path.substr(0, path.rfind('/') + 1) + "libcpu_backend_" + variant + ".so";
}

Kernels load(const std::string& variant) {
  const auto usable = usable_variants();
  if (std::find(usable.begin(), usable.end(), variant) == usable.end())
    throw std::invalid_argument("the kernel variant " + variant + " is not usable here");
  Kernels kernels;
  loading = &kernels;
  if (!dlopen(library_of(variant).c_str(), RTLD_NOW | RTLD_LOCAL))
    throw std::invalid_argument(dlerror());
  return kernels;
}

}  // namespace

Register::Register(const Kernel& kernel) { loading->emplace(kernel.name, kernel); }

std::vector<std::string> usable_variants() {
  // Asked once: in a virtual machine, CPUID takes tens of microseconds.
  static const std::vector<std::string> supported = supported_by_cpu();
  std::vector<std::string> names;
  for (const std::string& name : supported)
    if (access(library_of(name).c_str(), F_OK) == 0) names.push_back(name);
  return names;
}

const Kernel& find_kernel(const std::string& variant, const std::string& name) {
  static std::mutex mutex;
  static std::map<std::string, Kernels> loaded;
  std::lock_guard lock(mutex);
  if (!loaded.count(variant)) loaded.emplace(variant, load(variant));
  const auto found = loaded[variant].find(name);
  if (found == loaded[variant].end()) throw std::invalid_argument("no kernel is named " + name);
  return found->second;
}

}  // namespace cb
