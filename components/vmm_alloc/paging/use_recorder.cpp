#include "components/vmm_alloc/paging/use_recorder.h"

namespace mmgp::paging {
namespace {

Address name_of(const Storage& storage) { return storage.is_away() ? storage.alias() : storage.block; }

std::uint64_t in_nanoseconds(double seconds) { return static_cast<std::uint64_t>(seconds * 1e9); }

}  // namespace

void UseRecorder::note_operator(const Caller& caller, const Caller::Visit& visit) {
  const OwnTime own(own_time_);
  sink_('o', Address{},
        {visit.number, static_cast<std::uint64_t>(device_), caller.op.key, static_cast<std::uint64_t>(caller.op.kind),
         caller.skipped});
}

void UseRecorder::note_use(const Storage& storage, const Operand& operand) {
  const OwnTime own(own_time_);
  sink_('u', name_of(storage), {operand.slot, operand.flags});
}

void UseRecorder::note_fixed(const Storage& storage) { sink_('x', name_of(storage), {}); }

void UseRecorder::start(Caller::Visit& visit) {
  if (visit.recorded || bus_.streams().may_be_capturing()) return;
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> on_cpu =
      now - std::exchange(last_start_, now).value_or(now) - std::exchange(own_time_, {});
  const OwnTime own(own_time_);
  if (bus_.waits() > 0) bus_.stopwatch().collect();
  visit.noted = {in_nanoseconds(std::max(on_cpu.count(), 0.0)), stopwatch_.collect() ? 1U : 0U};
  visit.recorded = stopwatch_.start(visit.stream.handle);
}

void UseRecorder::stop(const Caller::Visit& visit) {
  const OwnTime own(own_time_);
  sink_('e', Address{}, {visit.number});
  if (!visit.recorded) return;
  if (bus_.streams().may_be_capturing()) return stopwatch_.cancel(*visit.recorded);
  stopwatch_.stop(*visit.recorded, [this, number = visit.number, noted = visit.noted](Stopwatch::Reading time) {
    // The job's waits for the pager are no part of its own time.
    const double owed = bus_.totals().waited - waited_;
    const double in_gap = std::min(owed, time.since_previous);
    const double in_operator = std::min(owed - in_gap, time.seconds);
    waited_ += in_gap + in_operator;
    sink_('t', Address{},
          {number, noted[0], in_nanoseconds(time.since_previous - in_gap), in_nanoseconds(time.seconds - in_operator),
           noted[1]});
  });
}

void UseRecorder::collect() {
  if (!bus_.streams().may_be_capturing()) stopwatch_.collect();
}

}  // namespace mmgp::paging
