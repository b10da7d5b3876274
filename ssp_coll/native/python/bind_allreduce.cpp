#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "ssp_coll/native/allreduce/allreduce.hpp"
#include "ssp_coll/native/python/bindings.hpp"
#include "ssp_coll/native/python/fast_arguments.hpp"

namespace ssp {
namespace {

using namespace nb::literals;
using namespace std::chrono_literals;
using Visit = Driver::Visit;
using NodeTuple = std::pair<std::vector<int>, std::vector<int>>;
using ProgramTuples = std::vector<std::tuple<size_t, size_t, std::vector<NodeTuple>,
                                             std::optional<ptrdiff_t>, std::optional<uint32_t>>>;
using GpuTuple = std::optional<std::tuple<int, cuda::Kernels, cuda::GpuDirect, bool>>;

Program to_program(const ProgramTuples& segments) {
  Program program;
  for (const auto& [start, count, nodes, target, twin] : segments) {
    program.push_back({start,
                       count,
                       {},
                       static_cast<size_t>(target.value_or(start)),
                       twin.value_or(program.size())});
    for (const auto& [inputs, readers] : nodes) program.back().nodes.push_back({inputs, readers});
  }
  return program;
}

nb::object array_at(uintptr_t address, const std::vector<npy_intp>& shape, nb::handle dtype,
                    nb::object keeper) {
  nb::object array =
      new_array(dtype, {shape.data(), shape.size()}, reinterpret_cast<void*>(address));
  PyArray_SetBaseObject(as_array(array), keeper.release().ptr());
  return array;
}

constexpr npy_intp kQuickBytes = 8 << 10;

// Takes the GIL back, if it was released, when it goes out of scope.
class Gil {
 public:
  bool held() const { return !released_; }
  void release() {
    if (held()) released_.emplace();
  }

 private:
  std::optional<WithoutGil> released_;
};

// How the caller stays in the engine.
enum class Stay { with_gil, without_gil };

// Why `begin` did not begin a call.
enum class Refusal { none, busy, halted, spent_buffer, buffer_as_out };

// The one record of where a name's call stands with Python: who will take its result. Whether its
// data still moves is the engine's matter.
enum class Claim {
  none,     // there is no call
  caller,   // a thread that is in a blocking call
  request,  // whoever waits for the Request
  ready,    // the same, and the call is known to have finished
  dropped,  // nobody: its Request is gone, and the name is free once the call finishes
  stopped,  // nobody, and no call will follow
};

bool is_requested(Claim claim) { return claim == Claim::request || claim == Claim::ready; }

class AllreduceHandle : public ChannelHandle {
 public:
  AllreduceHandle(DriverHandle& owner, const Identity& identity, const ProgramTuples& program,
                  const Spec& spec, std::vector<npy_intp> shape, const GpuTuple& gpu)
      : ChannelHandle{owner.driver, nullptr}, fast(std::move(shape), size_of(spec.dtype)) {
    Blueprint blueprint{to_program(program), spec, {}};
    if (gpu) {
      const auto& [index, kernels, direct, nic_is_far] = *gpu;
      blueprint.gpu = {index, kernels, direct, nic_is_far};
    }
    channel = open_channel(
        owner, [&](Group& group) { return Allreduce::create(group, identity, blueprint); });
  }

  ~AllreduceHandle() {
    if (result_ && !driver->forked()) stop();
  }

  enum class Outcome { declined, under_way, finished };

  // As much of a blocking call as needs no Python. A call that was declined has sent nothing.
  Outcome call(nb::handle x, nb::handle out, nb::object& tensor) {
    CallArrays arrays = arrays_for(x, out, true);
    bool finished = false;
    auto wait = [&](Visit& visit, Gil& gil) {
      finished = gil.held() && wait_for_punctual_peers(visit);
      if (finished) return count_wait(visit, *channel);
      gil.release();
      finished = wait_briefly(visit, *channel);
    };
    if (!run_on(arrays, Claim::caller, wait)) return Outcome::declined;
    tensor = std::move(arrays.tensor);
    return finished ? Outcome::finished : Outcome::under_way;
  }

  // Begins a Request's call, and returns what will hold its result. None has sent nothing.
  nb::object start(nb::handle x, nb::handle out) {
    const CallArrays arrays = arrays_for(x, out, false);
    // Data that came a moment after this thread had left would have to wake the progress thread.
    auto linger = [&](Visit& visit, Gil& gil) {
      if (!gil.held()) return;
      if (wait_for_punctual_peers(visit)) claim_ = Claim::ready;
      count_wait(visit, *channel);
    };
    if (!run_on(arrays, Claim::request, linger)) return nb::none();
    return arrays.tensor ? arrays.tensor : arrays.out;
  }

  // Ends a Request's small call if that takes no real wait. It keeps the GIL throughout.
  bool collect_at_once() {
    if (!is_requested(claim_) || driver->forked() || !is_quick()) return false;
    if (claim_ == Claim::request) {
      Visit visit(*driver);
      const bool finished = wait_for_punctual_peers(visit) && !channel->ended();
      count_wait(visit, *channel);
      if (!finished) return false;
    }
    collect();
    return true;
  }

  // The result of `call`, of the same kind as its `x`.
  PyObject* collect_like(nb::handle x, nb::object tensor) {
    nb::object result = collect();
    if (tensor && PyDict_CheckExact(x.ptr()))
      fast.blocks.leave_out(tensor, allreduce().source_clocks());
    if (tensor) return tensor.release().ptr();
    if (PyArray_CheckExact(x.ptr()) || result.is_none()) return result.release().ptr();
    PyArrayObject* array = as_array(result);
    return PyArray_IsScalar(x.ptr(), Generic) ? PyArray_ToScalar(PyArray_DATA(array), array)
                                              : PyArray_GETITEM(array, PyArray_BYTES(array));
  }

  // `result` keeps `out` alive, and is what `collect` returns.
  Refusal begin(uintptr_t x, uintptr_t out, nb::object result, bool blocking) {
    if (const Refusal refusal = admit(); refusal != Refusal::none) return refusal;
    // A caller that is about to wait stays, for the same reason as in `start`.
    auto linger = [&](Visit& visit, Gil&) {
      if (!blocking) return;
      visit.wait([&] { return channel->finished(); }, 1ms);
      count_wait(visit, *channel);
    };
    return run(reinterpret_cast<void*>(x), reinterpret_cast<void*>(out), result,
               blocking ? Claim::caller : Claim::request, Stay::without_gil, linger);
  }

  Refusal begin_flush(uintptr_t out, nb::object result, bool in_flush_all) {
    if (const Refusal refusal = admit(); refusal != Refusal::none) return refusal;
    stake(Claim::caller, result);
    const bool begun = visit(*driver, [&](Visit& visit) {
      if (visit.engine().halted() || channel->ended()) return false;
      allreduce().begin_flush(reinterpret_cast<void*>(out), in_flush_all);
      return true;
    });
    if (!begun) collect();
    return begun ? Refusal::none : Refusal::halted;
  }

  // Whether a call could begin now.
  Refusal admit() {
    if (claim_ == Claim::dropped && test() && claim_ == Claim::dropped) collect();
    if (claim_ == Claim::stopped) return Refusal::halted;
    return claim_ == Claim::none ? Refusal::none : Refusal::busy;
  }

  bool wait() {
    note_this_thread();
    return visit(*driver, [&](Visit& visit) { return wait_briefly(visit, *channel); });
  }

  bool test() {
    return visit(*driver, [&](Visit& visit) {
      allreduce().relent();
      visit.engine().progress();
      return channel->finished();
    });
  }

  nb::object result() const { return result_ ? result_ : nb::none(); }
  // Ends the call. Returns None if the name has been stopped.
  nb::object collect() {
    if (claim_ != Claim::stopped) claim_ = Claim::none;
    return result_ ? std::move(result_) : nb::none();
  }

  // These two return whether a Request's result is lost by it.
  bool drop() {
    if (!is_requested(claim_)) return false;
    claim_ = Claim::dropped;
    return true;
  }
  bool stop() {
    const Claim before = std::exchange(claim_, Claim::stopped);
    const nb::object result = std::move(result_);
    visit(*driver, [&](Visit& visit) {
      allreduce().let_go_of_output();
      await_gpu(visit);
    });
    return is_requested(before);
  }
  bool stopped() const { return claim_ == Claim::stopped; }

  // The address of registered memory and what keeps it mapped, or None if there is none to spare.
  nb::object lend() {
    using Slot = std::shared_ptr<std::byte>;
    const Slot slot = [&]() -> Slot {
      const WithoutGil released;
      // Committing can take long, so the engine goes on meanwhile.
      if (const auto region = (Visit(*driver), allreduce().region_to_commit())) {
        region->commit(region->size());
      }
      Visit visit(*driver);
      if (visit.engine().halted() || channel->ended()) return nullptr;
      const Slot lent = allreduce().lend();
      await_gpu(visit);
      return lent;
    }();
    if (!slot) return nb::none();
    nb::capsule keeper(new Slot(slot),
                       [](void* kept) noexcept { delete static_cast<Slot*>(kept); });
    return nb::make_tuple(reinterpret_cast<uintptr_t>(slot.get()), keeper);
  }

  Allreduce& allreduce() { return static_cast<Allreduce&>(*channel); }

  FastArguments fast;

 private:
  bool is_quick() const { return fast.bytes() <= kQuickBytes && !driver->crowded(); }

  // Short enough to keep the GIL for. Letting go of it would add a tenth to a small call.
  bool wait_for_punctual_peers(Visit& visit) {
    return visit.wait([&collective = allreduce()] { return collective.finished(); }, 3us);
  }

  CallArrays arrays_for(nb::handle x, nb::handle out, bool takes_numbers) const {
    if (claim_ != Claim::none || driver->forked()) return {};
    return fast.arrays_for(x, out, takes_numbers);
  }

  // Returns whether it has begun a call.
  template <class Then>
  bool run_on(const CallArrays& arrays, Claim claim, const Then& then) {
    // Another thread may have come in while the arguments were converted.
    if (!arrays.out || claim_ != Claim::none) return false;
    return run(PyArray_DATA(as_array(arrays.x)), PyArray_DATA(as_array(arrays.out)), arrays.out,
               claim, is_quick() ? Stay::with_gil : Stay::without_gil, then) == Refusal::none;
  }

  // Waits for the work that a GPU has been given so far, while the engine goes on.
  void await_gpu(Visit& visit) {
    Allreduce& collective = allreduce();
    if (!collective.on_gpu()) return;
    const Allreduce::Mark mark = collective.mark_gpu_work();
    auto over = [&] { return collective.gpu_has_reached(mark) || visit.engine().halted(); };
    while (!over()) visit.wait(over, 1s);
    if (!collective.gpu_has_reached(mark)) collective.drain_gpu();
  }

  void stake(Claim claim, nb::handle result) {
    note_this_thread();
    claim_ = claim;
    result_ = nb::borrow(result);
  }

  // Begins a call and runs `then`. On return the engine has its own copy of x.
  template <class Then>
  Refusal run(const void* x, void* out, nb::handle result, Claim claim, Stay stay,
              const Then& then) {
    stake(claim, result);
    const Refusal refusal = [&] {
      Gil gil;
      if (stay != Stay::with_gil) gil.release();
      Visit visit(*driver);
      Allreduce& collective = allreduce();
      Engine& engine = visit.engine();
      if (engine.halted() || collective.ended()) return Refusal::halted;
      if (collective.owns(out)) return Refusal::buffer_as_out;
      if (collective.owns(x) && !collective.is_lent(x)) return Refusal::spent_buffer;
      collective.begin_call(x, out);
      then(visit, gil);
      auto settled = [&] { return collective.taken() || engine.halted(); };
      while (!settled()) visit.wait(settled, 1s);
      collective.let_go_of_input();
      await_gpu(visit);
      return Refusal::none;
    }();
    if (refusal != Refusal::none) collect();
    return refusal;
  }

  Claim claim_ = Claim::none;
  nb::object result_;  // an array, or from `begin` a function that makes the result
};

}  // namespace

bool is_allreduce(nb::handle object) { return nb::isinstance<AllreduceHandle>(object); }

PyObject* call_allreduce(ChannelHandle* channel, PyObject* caller, PyObject* x,
                         PyObject* out) noexcept {
  auto* handle = static_cast<AllreduceHandle*>(channel);
  using Outcome = AllreduceHandle::Outcome;
  Outcome outcome = Outcome::declined;
  nb::object tensor;
  try {
    if (handle) outcome = handle->call(x, out, tensor);
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  auto ask_python = [&](const char* method, const char* format, auto... arguments) {
    return call_python([&] { return PyObject_CallMethod(caller, method, format, arguments...); });
  };
  if (outcome == Outcome::declined) return ask_python("_call_slowly", "OO", x, out);
  auto await_result = [&] { return nb::steal(ask_python("_await_result", nullptr)).is_valid(); };
  // An interrupt is taken here, where it can still poison the name.
  bool succeeded = outcome == Outcome::finished ? PyErr_CheckSignals() == 0 : await_result();
  // Another thread has released the name, which waiting reports.
  if (succeeded && handle->stopped()) succeeded = await_result();
  if (succeeded) return handle->collect_like(x, std::move(tensor));

  nb::python_error error;
  if (!nb::steal(ask_python("_poison", "O", error.value().ptr()))) PyErr_WriteUnraisable(caller);
  error.restore();
  return nullptr;
}

void bind_allreduce(nb::module_& module) {
  import_numpy();
  nb::enum_<Refusal>(module, "Refusal")
      .value("none", Refusal::none)
      .value("busy", Refusal::busy)
      .value("halted", Refusal::halted)
      .value("spent_buffer", Refusal::spent_buffer)
      .value("buffer_as_out", Refusal::buffer_as_out);
  using Handle = AllreduceHandle;
  nb::class_<FastArguments>(module, "FastArguments")
      .def("expect_result", &FastArguments::expect_result, "shape"_a, "in_place_offset"_a)
      .def("expect_blocks", &FastArguments::expect_blocks, "sent"_a, "received"_a)
      .def_rw("type", &FastArguments::type, nb::for_setter(nb::arg().none()))
      .def_rw("dtype", &FastArguments::dtype, nb::for_setter(nb::arg().none()))
      .def_rw("tensor_views", &FastArguments::tensor_views, nb::for_setter(nb::arg().none()));
  nb::class_<Handle, ChannelHandle>(module, "Allreduce")
      .def(nb::init<DriverHandle&, const Identity&, const ProgramTuples&, const Spec&,
                    std::vector<npy_intp>, const GpuTuple&>(),
           "driver"_a, "identity"_a, "program"_a, "spec"_a, "shape"_a, "gpu"_a.none())
      .def_ro("fast", &Handle::fast)
      .def("start", &Handle::start, "x"_a.none(), "out"_a.none())
      .def("collect_at_once", &Handle::collect_at_once)
      .def("begin", &Handle::begin)
      .def("begin_flush", &Handle::begin_flush)
      .def("flush_after_call",
           [](Handle& self) {
             visit(*self.driver, [&](Visit& visit) {
               if (!visit.engine().halted() && !self.channel->ended())
                 self.allreduce().flush_after_call();
             });
           })
      .def("wait", &Handle::wait)
      .def("test", &Handle::test)
      .def("admit", &Handle::admit)
      .def("result", &Handle::result)
      .def("collect", &Handle::collect)
      .def("drop", &Handle::drop)
      .def("stop", &Handle::stop)
      .def("lend", &Handle::lend)
      .def("owns",
           [](Handle& self, uintptr_t address) {
             return self.allreduce().owns(reinterpret_cast<void*>(address));
           })
      .def("bound",
           [](Handle& self) {
             return visit(*self.driver, [&](Visit&) { return self.allreduce().bound(); });
           })
      .def("clock",
           [](Handle& self) {
             return visit(*self.driver, [&](Visit&) { return self.allreduce().clock(); });
           })
      .def("set_clock",
           [](Handle& self, uint64_t clock) {
             visit(*self.driver, [&](Visit&) { self.allreduce().set_clock(clock); });
           })
      .def("source_clocks",
           [](Handle& self) {
             return visit(*self.driver, [&](Visit&) { return self.allreduce().source_clocks(); });
           })
      .def("contributors", [](Handle& self) {
        return visit(*self.driver, [&](Visit&) { return self.allreduce().contributors(); });
      });
  module.def("address_of", [](nb::handle array) {
    if (!PyArray_Check(array.ptr())) throw nb::type_error("not a NumPy array");
    return reinterpret_cast<uintptr_t>(PyArray_DATA(as_array(array)));
  });
  module.def("array_at", &array_at);
  module.def("allreduce_bytes",
             [](const ProgramTuples& program, const Spec& spec, const std::set<int>& remote) {
               return Layout(to_program(program), spec, remote).committed;
             });
  module.def("piece_elements", [](const ProgramTuples& program, const Spec& spec) {
    return Layout(to_program(program), spec, {}).piece;
  });
}

}  // namespace ssp
