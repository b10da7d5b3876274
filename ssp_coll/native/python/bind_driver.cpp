#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ssp_coll/native/python/bindings.hpp"

namespace ssp {
namespace {

using namespace nb::literals;
using namespace std::chrono_literals;
using Visit = Driver::Visit;
using Pair = std::pair<uint64_t, uint64_t>;

std::set<unsigned long> user_threads;

std::map<std::string, Pair> as_pairs(const std::map<std::string, Position>& positions) {
  std::map<std::string, Pair> pairs;
  for (const auto& [key, at] : positions) pairs[key] = {at.round, at.clock};
  return pairs;
}

// Turns a function of the engine, a group or a channel into a method that runs it under the lock.
template <class Result, class... Args>
auto locked(Result (*work)(Engine&, Args...)) {
  return [work](DriverHandle& handle, Args... args) {
    return visit(*handle.driver, [&](Visit& visit) { return work(visit.engine(), args...); });
  };
}

template <class Result, class... Args>
auto locked(Result (*work)(Group&, Args...)) {
  return [work](DriverHandle& handle, Args... args) {
    return visit(*handle.driver, [&](Visit&) { return work(*handle.group, args...); });
  };
}

template <class Result>
auto locked(Result (*work)(Channel&)) {
  return [work](ChannelHandle& handle) {
    return visit(*handle.driver, [&](Visit&) { return work(*handle.channel); });
  };
}

// Also returns once `watched`, if there is one, has finished.
void wait_for_news(DriverHandle& self, ChannelHandle* watched, uint64_t seen, double seconds) {
  visit(*self.driver, [&](Visit& visit) {
    Engine& engine = visit.engine();
    if (watched && watched->channel->finished()) return;
    visit.wait(
        [&] {
          return engine.control().news() != seen || engine.halted() ||
                 (watched && watched->channel->finished());
        },
        from_seconds(seconds));
    if (watched) count_wait(visit, *watched->channel);
  });
}

auto unopened_offers(Group& group) {
  std::map<std::string, std::map<int, Offer>> by_key;
  for (const std::string& key : group.control().unopened()) {
    by_key[key] = group.control().handshake(key).offers;
  }
  return by_key;
}

auto reports(Engine& engine) {
  std::map<int, std::tuple<uint64_t, std::string, std::map<std::string, Pair>>> by_peer;
  for (const auto& [peer, report] : engine.control().reports()) {
    by_peer[peer] = {report.query, report.note, as_pairs(report.positions)};
  }
  return by_peer;
}

auto spans(Engine& engine) {
  std::vector<std::tuple<std::string, std::string, int64_t, int64_t, uint64_t, uint64_t, int>> rows;
  if (!engine.trace()) return rows;
  for (const Span& span : engine.trace()->spans()) {
    rows.emplace_back(span.what, engine.trace()->label(span.channel),
                      Nanos(span.begin.time_since_epoch()).count(),
                      Nanos(span.end - span.begin).count(), span.clock, span.staleness, span.cause);
  }
  return rows;
}

nb::dict stats(ChannelHandle& handle) {
  const Stats stats = visit(*handle.driver, [&](Visit&) { return handle.channel->stats(); });
  std::map<int, double> blocked_on;
  for (const auto& [rank, time] : stats.blocked_on) blocked_on[rank] = to_seconds(time);
  nb::dict fields;
  fields["calls"] = stats.calls;
  fields["blocked_seconds"] = to_seconds(stats.blocked);
  fields["blocked_on"] = blocked_on;
  fields["bytes_sent"] = stats.bytes_sent;
  fields["bytes_received"] = stats.bytes_received;
  fields["copies"] = stats.copies;
  fields["last_staleness"] = stats.last_staleness;
  fields["staleness_histogram"] = stats.staleness_histogram;
  fields["memory_bytes"] = stats.memory_bytes;
  if (!stats.gpu_path.empty()) fields["gpu_path"] = stats.gpu_path;
  return fields;
}

void bind_channel(nb::module_& module) {
  nb::class_<ChannelHandle>(module, "Channel")
      .def("stats", &stats)
      .def("finished", locked(+[](Channel& channel) { return channel.finished(); }))
      .def("state", locked(+[](Channel& channel) { return channel.state(); }))
      .def("round", locked(+[](Channel& channel) { return channel.position().round; }))
      .def("need", locked(+[](Channel& channel) -> std::optional<Pair> {
             const auto need = channel.need();
             return need ? std::optional<Pair>({need->round, need->clock}) : std::nullopt;
           }))
      .def("awaited_neighbours",
           locked(+[](Channel& channel) { return channel.awaited_neighbours(); }))
      .def("least_clock_heard",
           locked(+[](Channel& channel) { return channel.least_clock_heard(); }))
      .def("events", locked(+[](Channel& channel) { return channel.events(); }))
      .def("release", locked(+[](Channel& channel) { channel.group().release(channel); }));
}

}  // namespace

void count_wait(Visit& visit, Channel& channel) {
  channel.count_blocked(visit.idle());
  if (Trace* trace = visit.engine().trace(); trace && visit.idle().count() > 0) {
    const Instant end = now();
    trace->add({"blocked", channel.id(), -1, end - visit.idle(), end, 0, 0});
  }
}

bool wait_briefly(Visit& visit, Channel& channel) {
  Engine& engine = visit.engine();
  // A healthy call of a large job can outlast 50 ms, and a return to Python would slow all of it.
  const Nanos limit = std::clamp<Nanos>(engine.fabric().size() * 1ms, 50ms, 200ms);
  visit.wait(
      [&] {
        return channel.finished() || engine.halted() ||
               channel.state() == Channel::State::mismatched;
      },
      limit);
  count_wait(visit, channel);
  return channel.finished() && !channel.ended();
}

void note_this_thread() {
  static thread_local bool noted = false;
  if (!noted) user_threads.insert(PyThread_get_thread_ident());
  noted = true;
}

void bind_driver(nb::module_& module) {
  module.attr("FOREVER") = kForever;
  module.def("note_this_thread", &note_this_thread);
  module.def("user_threads", [] { return user_threads; });
  module.def(
      "start",
      [](std::shared_ptr<rdma::Fabric> fabric, bool crowded, bool data_on_sockets,
         std::vector<int> cpus, double latency, bool traced) {
        const auto driver = Driver::start(
            std::move(fabric), {crowded, data_on_sockets, cpus, from_seconds(latency), traced});
        return DriverHandle{driver, driver->whole_job()};
      },
      "fabric"_a, "crowded"_a, "data_on_sockets"_a, "cpus"_a, "latency"_a, "traced"_a);

  using Text = const std::string&;
  nb::class_<DriverHandle>(module, "Driver")
      .def_prop_ro("forked", [](DriverHandle& handle) { return handle.driver->forked(); })
      .def("add_group",
           [](DriverHandle& handle, uint64_t id, const std::vector<int>& members) {
             return DriverHandle{handle.driver, visit(*handle.driver, [&](Visit& visit) {
                                   return visit.engine().add_group(id, members);
                                 })};
           })
      .def("news", locked(+[](Engine& engine) { return engine.control().news(); }))
      .def("wait", &wait_for_news, "watched"_a.none(), "seen_news"_a, "seconds"_a)
      .def("offers",
           locked(+[](Group& group, Text key) { return group.control().handshake(key).offers; }))
      .def("unopened_offers", locked(&unopened_offers))
      .def("announce_flushes", locked(+[](Group& group, Answer::Kind kind, const Rounds& rounds) {
             group.control().announce_flushes(kind, rounds);
           }))
      .def("answer", locked(+[](Group& group, Text key, uint64_t round, int peer) {
             return group.control().answer(key, round, peer);
           }))
      .def("runs_elsewhere", locked(+[](Group& group, Text key) {
             return group.control().handshake(key).runs_elsewhere;
           }))
      .def("count_curious",
           locked(+[](Group& group, int change) { group.control().count_curious(change); }))
      .def("fence", locked(+[](Group& group) { group.control().fence(); }))
      .def("unfenced", locked(+[](Group& group) { return group.control().unfenced(); }))
      .def("queries_from_below",
           locked(+[](Engine& engine) { return engine.control().queries_from_below(); }))
      .def("set_timeout",
           locked(+[](Engine& engine, double seconds) { engine.fabric().set_timeout(seconds); }))
      .def("ended", locked(+[](Group& group) { return group.control().ended(); }))
      .def("read_sockets", locked(+[](Engine& engine) {
             engine.serve_events();
             engine.catch_up();
           }))
      .def("failure", locked(+[](Engine& engine) { return engine.control().failure(); }))
      .def("post", locked(+[](Group& group, Text topic, Text value) {
             group.control().post(topic, value);
           }))
      .def("posts", locked(+[](Group& group, Text topic) {
             std::map<int, std::string> values;
             for (auto& [peer, post] : group.control().posts(topic)) values[peer] = post.first;
             return values;
           }))
      .def("dated_posts",
           locked(+[](Group& group, Text topic) { return group.control().posts(topic); }))
      .def("set_note", locked(+[](Engine& engine, Text note) { engine.control().set_note(note); }))
      .def("query", locked(+[](Engine& engine) { return engine.control().query(); }))
      .def("reports", locked(&reports))
      .def("positions", locked(+[](Engine& engine) { return as_pairs(engine.positions()); }))
      .def("describe", locked(+[](Engine& engine) { return engine.describe(); }))
      .def("counters", locked(+[](Engine& engine) { return engine.fabric().counters(); }))
      .def("spans", locked(&spans))
      .def("end", locked(+[](Group& group) { group.end(); }))
      .def("report_loss", locked(+[](Engine& engine, int rank, Text reason) {
             engine.control().fail({Failure::Kind::lost, rank, engine.fabric().rank(), reason});
           }))
      .def(
          "shut_down",
          [](DriverHandle& handle, double linger) {
            handle.driver->shut_down(from_seconds(linger));
          },
          nb::call_guard<WithoutGil>());
  bind_channel(module);
}

}  // namespace ssp
