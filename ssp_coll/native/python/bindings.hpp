#pragma once

#include <nanobind/nanobind.h>

#include "ssp_coll/native/engine/driver.hpp"
#include "ssp_coll/native/python/gil.hpp"

namespace ssp {

namespace nb = nanobind;

// Python's hold on the engine, from within one group.
struct DriverHandle {
  std::shared_ptr<Driver> driver;
  std::shared_ptr<Group> group;
};

// Python's hold on a channel. It keeps the engine alive too.
struct ChannelHandle {
  std::shared_ptr<Driver> driver;
  std::shared_ptr<Channel> channel;
};

// Runs `work(Driver::Visit&)` without the GIL. Its result must not be a Python object.
template <class Work>
auto visit(Driver& driver, Work&& work) {
  const WithoutGil released;
  Driver::Visit visit(driver);
  return work(visit);
}

// Opens the channel that `make(Group&)` returns. The engine goes on serving while that allocates.
template <class Make>
std::shared_ptr<Channel> open_channel(const DriverHandle& owner, const Make& make) {
  const WithoutGil released;
  const std::shared_ptr<Channel> channel = make(*owner.group);
  const Driver::Visit visit(*owner.driver);
  owner.group->open(channel);
  return channel;
}

// Waits for the channel's operation, but only briefly: signals, timeouts and diagnosis are left to
// Python. Returns whether the operation is over.
bool wait_briefly(Driver::Visit&, Channel&);

// Adds the visit's idle time to the channel's statistics and trace.
void count_wait(Driver::Visit&, Channel&);

// Notes that the calling thread uses the library, and so might break a deadlock. Needs the GIL.
void note_this_thread();

bool is_allreduce(nb::handle);
// A blocking call, which turns to the methods of `caller`, a FastCall, when it needs Python. The
// handle is an allreduce's, or null before one is open. A failure returns null with an exception.
PyObject* call_allreduce(ChannelHandle*, PyObject* caller, PyObject* x, PyObject* out) noexcept;

void bind_types(nb::module_&);
void bind_driver(nb::module_&);
void bind_allreduce(nb::module_&);
void bind_broadcast(nb::module_&);
void bind_fast_call(nb::module_&);
void bind_by_name(nb::module_&);
void bind_cuda(nb::module_&);
void bind_table(nb::module_&);
void bind_exit_status(nb::module_&);

}  // namespace ssp
