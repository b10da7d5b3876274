#include "rdma/native/verbs/library.hpp"

#ifdef RDMA_HAS_VERBS

#include <dlfcn.h>
#include <sys/resource.h>

#include <fstream>

namespace rdma::verbs {
namespace {

[[noreturn]] void throw_not_loaded() {
  const char* reason = dlerror();
  throw TransportError(std::string("libibverbs cannot be loaded (") + (reason ? reason : "") +
                       "); install libibverbs1 and ibverbs-providers (Debian, Ubuntu) or "
                       "libibverbs (Red Hat)");
}

// A preloaded definition comes first, as it would if the library were linked in.
template <class Function>
bool resolve(void* handle, const char* name, Function& function) {
  void* preloaded = dlsym(RTLD_DEFAULT, name);
  function = reinterpret_cast<Function>(preloaded ? preloaded : dlsym(handle, name));
  return function != nullptr;
}

Library load() {
  void* handle = dlopen("libibverbs.so.1", RTLD_NOW);
  if (!handle) throw_not_loaded();
  Library library;
#define RDMA_RESOLVE(name) \
  if (!resolve(handle, "ibv_" #name, library.name)) throw_not_loaded();
  RDMA_VERBS_FUNCTIONS(RDMA_RESOLVE)
#undef RDMA_RESOLVE
  resolve(handle, "ibv_reg_dmabuf_mr", library.reg_dmabuf_mr);
  // Refused if another user of the library, such as MPI, has registered memory already.
  library.guards_forks = library.fork_init() == 0;
  return library;
}

size_t pinned_kib() {
  std::ifstream status("/proc/self/status");
  size_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == "VmPin:") status >> kib;
  }
  return kib;
}

}  // namespace

const Library& ibv() {
  static const Library library = load();
  return library;
}

void throw_failure(const std::string& action, int error, size_t bytes) {
  const std::string failure = "cannot " + action + ": " + describe_errno(error);
  if (error == EMFILE || error == ENFILE) throw ResourceError(failure + "; raise `ulimit -n`");
  for (const int unresolved :
       {ETIMEDOUT, ENETUNREACH, EHOSTUNREACH, ENETDOWN, EADDRNOTAVAIL, ENODATA}) {
    if (error == unresolved) throw NoPath(failure);
  }
  // The kernel answers EPERM when the limit is zero, and EFAULT when a page cannot be backed.
  if (bytes == 0 || (error != ENOMEM && error != EPERM && error != EFAULT)) {
    throw TransportError(failure);
  }
  const size_t need_kib = pinned_kib() + (bytes + 1023) / 1024;
  const std::string need =
      failure + "; this rank needs " + std::to_string(need_kib) + " KiB of locked memory";
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY || limit.rlim_cur / 1024 >= need_kib) {
    throw ResourceError(need +
                        ", which the memlock limit allows, so the host or the device has run out; "
                        "use smaller arrays or fewer ranks on each host");
  }
  throw ResourceError(need + " and the memlock limit is " + std::to_string(limit.rlim_cur / 1024) +
                      " KiB; raise it with `ulimit -l unlimited` (memlock in "
                      "/etc/security/limits.conf, --ulimit memlock=-1 for Docker; in Slurm "
                      "LimitMEMLOCK for slurmd, and --propagate=NONE)");
}

}  // namespace rdma::verbs

#endif
