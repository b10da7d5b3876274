// libibverbs, loaded at run time, and ownership of what it creates.
#pragma once

#ifdef RDMA_HAS_VERBS  // set by CMakeLists.txt if the headers are installed

#include <infiniband/verbs.h>

#include <cerrno>
#include <memory>
#include <string>

#include "rdma/native/descriptor.hpp"
#include "rdma/native/fabric.hpp"

namespace rdma::verbs {

// The exported functions. Posting, polling and arming are inline in the header and need no symbol.
#define RDMA_VERBS_FUNCTIONS(F) \
  F(ack_async_event)            \
  F(ack_cq_events)              \
  F(alloc_pd)                   \
  F(close_device)               \
  F(create_comp_channel)        \
  F(create_cq)                  \
  F(create_qp)                  \
  F(dealloc_pd)                 \
  F(dereg_mr)                   \
  F(destroy_comp_channel)       \
  F(destroy_cq)                 \
  F(destroy_qp)                 \
  F(event_type_str)             \
  F(fork_init)                  \
  F(free_device_list)           \
  F(get_async_event)            \
  F(get_cq_event)               \
  F(get_device_list)            \
  F(get_device_name)            \
  F(modify_qp)                  \
  F(open_device)                \
  F(query_device)               \
  F(query_gid)                  \
  F(query_port)                 \
  F(reg_mr)                     \
  F(wc_status_str)

struct Library {
#define RDMA_DECLARE(name) decltype(&::ibv_##name) name = nullptr;
  RDMA_VERBS_FUNCTIONS(RDMA_DECLARE)
#undef RDMA_DECLARE
  // Null before rdma-core 34, whose headers do not declare it either.
  ibv_mr* (*reg_dmabuf_mr)(ibv_pd*, uint64_t offset, size_t length, uint64_t iova, int fd,
                           int access) = nullptr;
  bool guards_forks = false;  // whether registered pages stay with the parent by themselves
};

// Loads the library on first use. Throws TransportError, saying how to get it.
const Library& ibv();

// A fault that passes if a port or its link comes back.
struct NoPath : TransportError {
  using TransportError::TransportError;
};

// Throws for `error`, an errno: ResourceError if pinning `bytes` more met a limit, NoPath if an
// address could not be resolved, else TransportError.
[[noreturn]] void throw_failure(const std::string& action, int error, size_t bytes = 0);

// A forked child shares the device's descriptor, and must not destroy its parent's objects.
template <class T>
struct Destroyer {
  int (*destroy)(T*) = nullptr;
  Birthplace birthplace;
  void operator()(T* object) const {
    if (!birthplace.forked()) destroy(object);
  }
};

template <class T>
using Owned = std::unique_ptr<T, Destroyer<T>>;

// Takes the result of a call that returns null and sets errno on failure.
template <class T>
Owned<T> own(T* object, int (*destroy)(T*), const char* action, size_t pinned_bytes = 0) {
  if (const int error = errno; !object) throw_failure(action, error, pinned_bytes);
  return Owned<T>(object, {destroy, {}});
}

}  // namespace rdma::verbs

#endif
