// Simulated time, in seconds: the CPU's, each stream's, and that of the bus in each direction.
#pragma once

#include <deque>
#include <unordered_map>

#include "components/vmm_alloc/driver/driver.h"

namespace mmgp::sim {

// Work that takes no time leaves every stream and event at or before the CPU's time, so all of it counts as done.
class Clocks {
 public:
  enum Direction { kToDevice, kToHost };

  explicit Clocks(double bus_rate) : bus_rate_(bus_rate) {}

  double now() const { return cpu_; }
  void spend(double seconds) { cpu_ += seconds; }
  // Queues a kernel.
  void run(StreamHandle stream, double seconds) { streams_[stream] = start_of(stream) + seconds; }
  // Queues a copy. Each direction of the bus carries one at a time, in the order in which they were queued.
  void transfer(StreamHandle stream, Direction direction, Bytes size) {
    const double start = std::max(start_of(stream), bus_[direction]);
    streams_[stream] = bus_[direction] = start + static_cast<double>(size) / bus_rate_;
    auto& queued = copies_[direction];
    while (!queued.empty() && queued.front().second <= cpu_) queued.pop_front();
    queued.emplace_back(start, bus_[direction]);
  }

  void record(EventHandle event, StreamHandle stream) { events_[event] = start_of(stream); }
  void record_all(EventHandle event) { events_[event] = end_of_all(); }
  void wait(StreamHandle stream, EventHandle event) { streams_[stream] = std::max(streams_[stream], events_[event]); }
  double time_of(EventHandle event) { return events_[event]; }
  bool has_passed(EventHandle event) { return events_[event] <= cpu_; }
  bool is_idle(StreamHandle stream) { return streams_[stream] <= cpu_; }

  // These make the CPU wait.
  void finish(EventHandle event) { cpu_ = std::max(cpu_, events_[event]); }
  void finish(StreamHandle stream) { cpu_ = start_of(stream); }
  // The driver changes page tables with a copy engine, and so waits for the copies that are running.
  void finish_running_copies() {
    const double start = cpu_;
    for (const auto& queued : copies_) {
      const auto running =
          std::partition_point(queued.begin(), queued.end(), [&](const auto& each) { return each.second <= start; });
      if (running != queued.end() && running->first < start) cpu_ = std::max(cpu_, running->second);
    }
  }
  void finish_all() { cpu_ = end_of_all(); }

 private:
  double start_of(StreamHandle stream) { return std::max(cpu_, streams_[stream]); }
  double end_of_all() const {
    double end = cpu_;
    for (const auto& [stream, time] : streams_) end = std::max(end, time);
    return end;
  }

  const double bus_rate_;
  double cpu_ = 0;
  std::array<double, 2> bus_{};
  std::array<std::deque<std::pair<double, double>>, 2> copies_;  // These are the start and the end of each.
  std::unordered_map<StreamHandle, double> streams_;
  std::unordered_map<EventHandle, double> events_;
};

}  // namespace mmgp::sim
