// The Python face of the fabric. The engine takes a Fabric from here and calls it natively; the
// methods are for set-up, diagnosis and tests, and rely on the GIL as the lock.
#include <fcntl.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "rdma/native/limits.hpp"
#include "rdma/native/router.hpp"
#include "rdma/native/verbs/bindings.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace rdma {
namespace {

using NeedsNoLock = nb::call_guard<nb::gil_scoped_release>;

struct PeerView {
  std::shared_ptr<const std::byte> data;
  size_t size;
};

class EventList final : public Receiver {
 public:
  nb::list events;

  void on_notice(int peer, std::string_view notice) override { add("notice", peer, notice); }
  void on_control(int peer, std::string_view message) override { add("control", peer, message); }
  void on_disconnect(int peer, const std::string& why) override { add("disconnect", peer, why); }
  void on_fault(int peer, const std::string& why) override { add("fault", peer, why); }

 private:
  void add(const char* kind, int peer, std::string_view bytes) {
    events.append(nb::make_tuple(kind, peer, nb::bytes(bytes.data(), bytes.size())));
  }
};

template <bool (Fabric::*Poll)(Receiver&)>
nb::list collect(Fabric& fabric) {
  EventList receiver;
  (fabric.*Poll)(receiver);
  return receiver.events;
}

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

RegionKey parse_key(const nb::bytes& bytes) {
  RegionKey key;
  if (bytes.size() != sizeof key) {
    throw TransportError("a region's key has " + std::to_string(sizeof key) + " bytes, not " +
                         std::to_string(bytes.size()));
  }
  std::memcpy(&key, bytes.c_str(), sizeof key);
  return key;
}

Descriptor duplicate(int fd) { return {fcntl(fd, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"}; }

int region_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Region& region = *nb::inst_ptr<Region>(self);
  if (region.on_device()) {
    PyErr_SetString(PyExc_BufferError, "this region is in GPU memory");
    return -1;
  }
  return PyBuffer_FillInfo(view, self, region.data(), region.size(), 0, flags);
}

int peer_buffer(PyObject* self, Py_buffer* view, int flags) {
  const PeerView& peer = *nb::inst_ptr<PeerView>(self);
  return PyBuffer_FillInfo(view, self, const_cast<std::byte*>(peer.data.get()), peer.size, 1,
                           flags);
}

void translate(const std::exception_ptr& thrown, void*) {
  const auto raise = [](const char* name, const std::exception& error) {
    PyErr_SetString(nb::module_::import_("rdma").attr(name).ptr(), error.what());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const ResourceError& error) {
    raise("ResourceError", error);
  } catch (const TransportError& error) {
    raise("TransportError", error);
  }
}

void bind_memory(nb::module_& module) {
  static PyType_Slot region_slots[] = {{Py_bf_getbuffer, (void*)region_buffer}, {0, nullptr}};
  static PyType_Slot peer_slots[] = {{Py_bf_getbuffer, (void*)peer_buffer}, {0, nullptr}};
  nb::class_<PeerView>(module, "PeerView", nb::type_slots(peer_slots));
  nb::class_<Region>(module, "Region", nb::type_slots(region_slots))
      .def("commit", &Region::commit, "size"_a, NeedsNoLock())
      .def_prop_ro("size", &Region::size)
      .def_prop_ro("key",
                   [](const Region& self) { return nb::bytes(&self.key(), sizeof(RegionKey)); });
  module.def(
      "memory_headroom",
      [](const std::string& root) {
        const Headroom room = memory_headroom(root);
        return std::tuple(room.bytes, room.limit, room.fix);
      },
      "root"_a = "");
}

void bind_link(nb::module_& module) {
  nb::class_<Link>(module, "Link")
      .def_prop_ro("transport", &Link::transport)
      .def_prop_ro("shares_memory", &Link::shares_memory)
      .def_prop_ro("backlog", &Link::backlog)
      .def(
          "map",
          [](Link& self, const nb::bytes& bytes) {
            const RegionKey key = parse_key(bytes);
            return PeerView{self.map(key), key.size};
          },
          "key"_a)
      .def(
          "write",
          [](Link& self, const std::shared_ptr<Region>& source, size_t source_offset,
             const nb::bytes& target, size_t target_offset, size_t size) {
            self.write(source, source_offset, parse_key(target), target_offset, size);
          },
          "source"_a, "source_offset"_a, "target"_a, "target_offset"_a, "size"_a)
      .def(
          "notify",
          [](Link& self, const nb::bytes& notice, bool urgent) {
            self.notify(view_of(notice), urgent);
          },
          "notice"_a, "urgent"_a = false);
}

void bind_fabric(nb::module_& module) {
  nb::enum_<Wake>(module, "Wake")
      .value("never", Wake::never)
      .value("urgent", Wake::urgent)
      .value("always", Wake::always);
  nb::class_<Fabric>(module, "Fabric")
      .def_prop_ro("rank", &Fabric::rank)
      .def_prop_ro("size", &Fabric::size)
      .def_prop_ro("fd", &Fabric::fd)
      .def_prop_ro("control_drained", &Fabric::control_drained)
      .def("allocate", &Fabric::allocate, "size"_a, "committed"_a, "peers"_a, NeedsNoLock())
      .def(
          "enroll_device",
          [](Fabric& self, uintptr_t address, size_t size, int dmabuf_fd) {
            const std::shared_ptr<std::byte> borrowed(reinterpret_cast<std::byte*>(address),
                                                      [](std::byte*) {});
            return self.enroll_device(borrowed, size, dmabuf_fd);
          },
          "address"_a, "size"_a, "dmabuf_fd"_a = -1, NeedsNoLock())
      .def("transport", &Fabric::transport, "peer"_a)
      .def("link", &Fabric::link, "peer"_a, nb::rv_policy::reference_internal)
      .def(
          "send_control",
          [](Fabric& self, int peer, const nb::bytes& message) {
            self.send_control(peer, view_of(message));
          },
          "peer"_a, "message"_a)
      .def(
          "send_control_to_all",
          [](Fabric& self, const nb::bytes& message) {
            self.send_control_to_all(view_of(message));
          },
          "message"_a)
      .def("flush", &Fabric::flush)
      .def("poll", collect<&Fabric::poll>)
      .def("poll_events", collect<&Fabric::poll_events>)
      .def("arm", &Fabric::arm, "level"_a)
      .def("set_timeout", &Fabric::set_timeout, "seconds"_a)
      .def("counters", &Fabric::counters)
      .def("close", &Fabric::close);
}

using ContactFields = std::tuple<std::vector<std::string>, int, nb::bytes, nb::bytes>;

void open_switchboard(Router& router, int listener, const std::vector<ContactFields>& fields,
                      double timeout) {
  std::vector<Contact> contacts;
  for (const auto& [addresses, port, to, from] : fields) {
    contacts.push_back({addresses, port, std::string(view_of(to)), std::string(view_of(from))});
  }
  router.open_switchboard(duplicate(listener), std::move(contacts), timeout);
}

void bind_router(nb::module_& module) {
  nb::class_<Router, Fabric>(module, "Router")
      .def(nb::init<int, int, double>(), "rank"_a, "size"_a, "timeout"_a)
      .def("open_shm", &Router::open_shm, "members"_a)
      .def(
          "route_over_shm",
          [](Router& self, int peer, int arena, int doorbell) {
            self.route_over_shm(peer, duplicate(arena), duplicate(doorbell));
          },
          "peer"_a, "arena"_a, "doorbell"_a)
      .def("route_over_verbs", &Router::route_over_verbs, "transport"_a, "peers"_a)
      .def(
          "adopt_socket",
          [](Router& self, int peer, int fd) {
            self.adopt_socket(peer, {fd, "adopt a socket"});
          },
          "peer"_a, "fd"_a)
      .def("open_switchboard", &open_switchboard, "listener"_a, "contacts"_a, "timeout"_a);
}

void bind_overlay(nb::module_& module) {
  module.def("families", [](int rank, int size) {
    const Overlay overlay(rank, size);
    return std::pair(overlay.families[0], overlay.families[1]);
  });
  module.def("next_hop", &Overlay::next_hop);
}

}  // namespace
}  // namespace rdma

NB_MODULE(_fabric, module) {
  // Objects that a daemon thread or a forked child still holds at exit are not leaks.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(rdma::translate);
  module.attr("MAX_NOTICE_BYTES") = rdma::kMaxNoticeBytes;
  module.attr("MAX_CONTROL_BYTES") = rdma::kMaxControlBytes;
  rdma::bind_memory(module);
  rdma::bind_link(module);
  rdma::bind_fabric(module);
  nb::class_<rdma::Transport>(module, "Transport").def("close", &rdma::Transport::close);
  rdma::bind_router(module);
  rdma::bind_overlay(module);
  rdma::bind_verbs(module);
}
