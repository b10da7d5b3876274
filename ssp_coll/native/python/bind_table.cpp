#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "ssp_coll/native/python/bindings.hpp"
#include "ssp_coll/native/table/table.hpp"

namespace ssp {
namespace {

using table::Call;
using table::Shard;
using table::Table;
using Visit = Driver::Visit;

// Holds the shard apart from Python's object, since the engine drops it without the GIL.
struct ShardHandle {
  ShardHandle(uint64_t rows, size_t cols, Dtype dtype, int rank, uint32_t ranks)
      : shard(std::make_shared<Shard>(table::Shape{rows, cols, dtype, ranks}, rank)) {}
  explicit ShardHandle(std::shared_ptr<Shard> shard) : shard(std::move(shard)) {}

  void list_rows(uint64_t first, size_t count, uintptr_t out) const {
    for (size_t at = 0; at < count; ++at) {
      reinterpret_cast<uint64_t*>(out)[at] = shard->shape.row_at({shard->rank, first + at});
    }
  }

  void fill(uint64_t first, size_t count, uintptr_t values) const {
    const table::RowArithmetic arithmetic(shard->shape);
    for (size_t at = 0; at < count; ++at) {
      arithmetic.assign(shard->at(first + at),
                        reinterpret_cast<std::byte*>(values) + at * shard->shape.delta_bytes());
    }
  }

  auto bytes() const {
    return nb::ndarray<nb::numpy, const uint8_t>(shard->at(0),
                                                 {shard->rows * shard->shape.row_bytes()});
  }

  std::shared_ptr<Shard> shard;
};

// To be read once the table has been salvaged.
struct LeftoversHandle {
  template <class T>
  static auto view(const std::vector<T>& values) {
    return nb::ndarray<nb::numpy, const uint8_t>(values.data(), {values.size() * sizeof(T)});
  }

  auto labels() const { return view(kept->labels); }
  auto deltas() const { return view(kept->deltas); }
  auto consumed() const { return view(kept->consumed); }
  std::optional<ShardHandle> shard() const {
    return kept->shard ? std::optional(ShardHandle(kept->shard)) : std::nullopt;
  }

  std::shared_ptr<table::Leftovers> kept = std::make_shared<table::Leftovers>();
};

// How a call stands when it returns to Python.
enum Outcome { kFinished, kUnderWay, kHalted, kBadRow };

// Python makes one call at a time, and keeps its arrays in `held` until it is over.
class TableHandle : public ChannelHandle {
 public:
  TableHandle(DriverHandle& owner, const Identity& identity, const ShardHandle& shard,
              uint64_t staleness, size_t cache_bytes, std::optional<double> patience)
      : ChannelHandle{owner.driver, nullptr}, rows_(shard.shard->shape.rows) {
    channel = open_channel(owner, [&](Group& group) {
      return std::make_shared<Table>(group, identity, shard.shard, Bound(staleness, patience),
                                     cache_bytes);
    });
  }

  ~TableHandle() {
    if (!driver->forked()) abandon();
  }

  template <Call::Kind kind>
  Outcome call(uintptr_t rows, size_t count, uintptr_t data, bool bulk, nb::object held) {
    const Call call{kind, bulk, reinterpret_cast<const uint64_t*>(rows), count,
                    reinterpret_cast<std::byte*>(data)};
    if (std::any_of(call.rows, call.rows + count, [&](uint64_t row) { return row >= rows_; })) {
      return kBadRow;
    }
    held_ = std::move(held);
    const Outcome outcome = run([&] { table().begin(call); });
    if (outcome != kUnderWay) held_.reset();
    return outcome;
  }

  Outcome clock() {
    return run([&] { table().begin({Call::Kind::clock}); });
  }

  Outcome flush(const std::string& remark) {
    if (remark.size() > table::kMostRemarkBytes) throw std::length_error("the remark is too long");
    return run([&] { table().begin_flush(remark); });
  }

  uint64_t bound() {
    return visit(*driver, [&](Visit&) { return table().bound(); });
  }

  auto remarks() {
    return visit(*driver, [&](Visit&) { return table().remarks(); });
  }

  void abandon() {
    visit(*driver, [&](Visit&) { table().abandon(); });
    held_.reset();
  }

  void keep_leftovers(const LeftoversHandle& handle) {
    visit(*driver, [&](Visit&) { table().keep_leftovers(handle.kept); });
  }

  void salvage() {
    visit(*driver, [&](Visit&) { table().salvage(); });
  }

  // For an inc that came too late to be begun.
  void leave_over(uintptr_t rows, size_t count, uintptr_t deltas) {
    visit(*driver, [&](Visit&) {
      table().leave_over(reinterpret_cast<const uint64_t*>(rows), count,
                         reinterpret_cast<const std::byte*>(deltas));
    });
  }

 private:
  Table& table() { return static_cast<Table&>(*channel); }

  template <class Begin>
  Outcome run(const Begin& begin) {
    note_this_thread();
    return visit(*driver, [&](Visit& visit) {
      const bool mismatched = channel->state() == Channel::State::mismatched;
      if (visit.engine().halted() || channel->ended() || mismatched) return kHalted;
      begin();
      return wait_briefly(visit, *channel) ? kFinished : kUnderWay;
    });
  }

  const uint64_t rows_;
  nb::object held_;
};

}  // namespace

void bind_table(nb::module_& module) {
  nb::enum_<Outcome>(module, "TableOutcome")
      .value("finished", kFinished)
      .value("under_way", kUnderWay)
      .value("halted", kHalted)
      .value("bad_row", kBadRow);
  nb::class_<ShardHandle>(module, "Shard")
      .def(nb::init<uint64_t, size_t, Dtype, int, uint32_t>())
      .def("list_rows", &ShardHandle::list_rows)
      .def("fill", &ShardHandle::fill)
      .def("bytes", &ShardHandle::bytes, nb::rv_policy::reference_internal);
  nb::class_<LeftoversHandle>(module, "Leftovers")
      .def(nb::init<>())
      .def("shard", &LeftoversHandle::shard)
      .def("labels", &LeftoversHandle::labels, nb::rv_policy::reference_internal)
      .def("deltas", &LeftoversHandle::deltas, nb::rv_policy::reference_internal)
      .def("consumed", &LeftoversHandle::consumed, nb::rv_policy::reference_internal);
  nb::class_<TableHandle, ChannelHandle>(module, "Table")
      .def(nb::init<DriverHandle&, const Identity&, const ShardHandle&, uint64_t, size_t,
                    std::optional<double>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("patience") = nb::none())
      .def("bound", &TableHandle::bound)
      .def("get", &TableHandle::call<Call::Kind::get>)
      .def("inc", &TableHandle::call<Call::Kind::inc>)
      .def("clock", &TableHandle::clock)
      .def("flush", &TableHandle::flush)
      .def("remarks", &TableHandle::remarks)
      .def("keep_leftovers", &TableHandle::keep_leftovers)
      .def("salvage", &TableHandle::salvage)
      .def("leave_over", &TableHandle::leave_over)
      .def("abandon", &TableHandle::abandon);
}

}  // namespace ssp
