// Times work on the GPU, without waiting for it. A driver call that fails only loses a measurement.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "components/vmm_alloc/paging/transfer/events.h"

namespace mmgp::paging {

class Stopwatch {
 public:
  struct Span {
    StreamHandle stream;
    EventHandle start;
  };
  struct Reading {
    double seconds;
    double since_previous;  // For chained spans, this is the time from the end of the one before to this one's start.
  };
  using Report = std::function<void(Reading)>;

  // With `is_chained`, no span is left out to save events.
  Stopwatch(Driver& driver, int device, bool is_chained = false)
      : driver_(driver), device_(device), is_chained_(is_chained), events_(driver, device, true) {}

  // The stream must not capture until the span has been stopped or cancelled.
  std::optional<Span> start(StreamHandle stream);
  // Returns false if the span is lost. Otherwise `collect` will call `report`, in the order of these calls.
  bool stop(Span span, Report report);
  void cancel(Span span) { events_.give_back(span.start); }
  // Reports the spans that have ended, and returns whether that was all of them.
  bool collect();

 private:
  struct Stopped {
    EventHandle start;
    EventHandle end;
    Report report;
  };

  double seconds_between(EventHandle first, EventHandle second) const;

  Driver& driver_;
  const int device_;
  const bool is_chained_;
  Events events_;
  std::deque<Stopped> stopped_;
  std::optional<EventHandle> previous_end_;
};

}  // namespace mmgp::paging
