#include "components/vmm_alloc/paging/transfer/stopwatch.h"

namespace mmgp::paging {
namespace {

constexpr std::size_t kMostSpans = 4096;

}  // namespace

std::optional<Stopwatch::Span> Stopwatch::start(StreamHandle stream) try {
  if (!is_chained_ && stopped_.size() >= kMostSpans) return std::nullopt;
  return Span{stream, events_.record(stream)};
} catch (const DriverError&) {
  return std::nullopt;
}

bool Stopwatch::stop(Span span, Report report) try {
  stopped_.push_back({span.start, events_.record(span.stream), std::move(report)});
  return true;
} catch (const DriverError&) {
  cancel(span);
  return false;
}

bool Stopwatch::collect() {
  for (; !stopped_.empty() && events_.has_passed(stopped_.front().end); stopped_.pop_front()) {
    const Stopped& span = stopped_.front();
    span.report({seconds_between(span.start, span.end),
                 is_chained_ && previous_end_ ? seconds_between(*previous_end_, span.start) : 0});
    events_.give_back(span.start);
    if (previous_end_) events_.give_back(*previous_end_);
    previous_end_ = span.end;
  }
  return stopped_.empty();
}

double Stopwatch::seconds_between(EventHandle first, EventHandle second) const {
  double seconds = 0;
  return driver_.seconds_between(device_, first, second, &seconds) == Status::kOk ? std::max(seconds, 0.0) : 0;
}

}  // namespace mmgp::paging
