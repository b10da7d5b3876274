#include "ssp_coll/native/cuda/api.hpp"

#include <dlfcn.h>

namespace ssp::cuda {
namespace {

constexpr Result kOutOfMemory = 2;

std::string explain(const Api& driver, Result result, const char* action) {
  const char* words = nullptr;
  driver.cuGetErrorString(result, &words);
  return std::string("CUDA cannot ") + action + ": " + (words ? words : "unknown error") +
         " (error " + std::to_string(result) + ")";
}

void* find(void* library, const char* name) {
  if (void* function = dlsym(library, name)) return function;
  throw Error(std::string("the NVIDIA driver lacks ") + name +
              "; it must be for CUDA 11.7 or later");
}

Api load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) throw Error("there is no NVIDIA driver (libcuda.so.1) on this host");
  Api driver;
#define SSP_LOAD(name, ...) \
  driver.name = reinterpret_cast<decltype(driver.name)>(find(library, #name));
  SSP_CUDA_FUNCTIONS(SSP_LOAD)
#undef SSP_LOAD
  if (const Result result = driver.cuInit(0)) throw Error(explain(driver, result, "start"));
  return driver;
}

}  // namespace

const Api& api() {
  static const Api driver = load();
  return driver;
}

void check(Result result, const char* action) {
  if (result == kOutOfMemory) throw rdma::ResourceError(explain(api(), result, action));
  if (result != 0) throw Error(explain(api(), result, action));
}

}  // namespace ssp::cuda
