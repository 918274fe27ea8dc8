// What the C ABI's functions share: the handle, the guard against exceptions, and conversions between C and C++ types.
#pragma once

#include <array>
#include <cstdio>

#include "components/base/mutex.h"
#include "components/vmm_alloc/api/vmm_alloc.h"
#include "components/vmm_alloc/core/common/errors.h"
#include "components/vmm_alloc/core/device/allocator.h"
#include "components/vmm_alloc/core/device/pinned.h"
#include "components/vmm_alloc/core/device/pinned_cache.h"
#include "components/vmm_alloc/core/device/sharing.h"
#include "components/vmm_alloc/driver/os.h"
#include "components/vmm_alloc/ledger/ledger.h"
#include "components/vmm_alloc/ledger/trace.h"
#include "components/vmm_alloc/paging/pager.h"
#include "components/vmm_alloc/sim/gpu.h"

struct mmgp_ledger : mmgp::Ledger {};

namespace mmgp::api {

// The core takes only one observer, so this one passes each change on to the ledger, the trace and the binding.
struct Watchers {
  void operator()(const Change& change) const {
    const int device = change.stream.device;
    const Bytes size = round_up(change.size, kAlignment);  // The ledger counts what a block takes, as the totals do.
    const bool is_free =
        change.kind == Change::Kind::kFreeRequested || change.kind == Change::Kind::kFreedWhilePagedOut;
    if (ledger && change.alias != Address{}) {
      if (change.kind == Change::Kind::kAllocated) ledger->note_move(device, change.alias, change.address, change.away);
      if (is_free) ledger->note_move(device, change.address, change.alias, {Away::Kind::kPagedOut, size});
    } else if (ledger && change.kind == Change::Kind::kAllocated) {
      ledger->note_allocation(device, change.address, size, {change.allocated, change.reserved}, change.away);
    } else if (ledger && change.kind == Change::Kind::kMoved) {
      ledger->note_move(device, change.address, change.address, change.away);
    } else if (ledger && is_free) {
      ledger->note_free(device, change.address, size, change.allocated);
    } else if (ledger && change.kind == Change::Kind::kInherited) {
      ledger->note_inherited(device, change.size, {change.allocated, change.reserved});
    }
    if (trace) trace->note(change);
    if (binding && change.kind <= Change::Kind::kUnmapped) binding(change);
  }

  Ledger* ledger = nullptr;
  std::shared_ptr<Trace> trace;
  Observer binding;
};

}  // namespace mmgp::api

struct mmgp_allocator {
  mmgp_allocator(std::unique_ptr<mmgp::Driver> gpu, const mmgp::Policy& policy, std::shared_ptr<mmgp::PinnedBudget> ram)
      : driver(std::move(gpu)),
        simulated(dynamic_cast<mmgp::sim::Gpu*>(driver.get())),
        core(*driver, policy, std::move(ram)) {}

  // Says whether this is a forked child, where CUDA does not work and the parent's threads may have held the locks.
  bool orphaned() const { return !simulated && mmgp::os::forked(); }
  // Says whether the process is a forked child or is exiting. The calls that destructors make then do nothing.
  bool winding_down() const { return orphaned() || (!simulated && mmgp::os::exiting()); }

  mmgp::api::Watchers watchers() {
    const mmgp::Lock lock(watchers_mutex_);
    return watchers_;
  }
  template <class Edit>
  void change_watchers(Edit edit) {
    const mmgp::Lock lock(watchers_mutex_);
    edit(watchers_);
    core.set_observer(watchers_.ledger || watchers_.trace || watchers_.binding ? watchers_ : mmgp::Observer());
  }

  std::unique_ptr<mmgp::Driver> driver;
  mmgp::sim::Gpu* simulated;
  mmgp::Allocator core;
  mmgp::Sharing sharing{core};
  mmgp::Pinned pinned{core};
  mmgp::PinnedCache pinned_cache{core};
  mmgp::paging::Pager pager{core};

 private:
  mmgp::Mutex watchers_mutex_;
  mmgp::api::Watchers watchers_ MMGP_GUARDED_BY(watchers_mutex_);
};

namespace mmgp::api {

// The error text has no destructor, so it still works in a thread that is ending.
inline thread_local std::array<char, 2048> last_error;

struct ThisThread {
  int plain_depth = 0;
  std::uint64_t region = 0;
  bool callback_failed = false;  // `last_error` says why.
  paging::Caller* caller = nullptr;
};
inline thread_local ThisThread this_thread;

// The one allocator that a framework has been connected to.
inline std::atomic<mmgp_allocator*> paging_allocator{nullptr};

paging::Caller& new_caller(mmgp_allocator* allocator);
inline paging::Caller& this_caller(mmgp_allocator* allocator) {
  return this_thread.caller ? *this_thread.caller : new_caller(allocator);
}

// Runs what needs pinned RAM, and runs it again if that is short and the pager had some to spare.
template <class Body>
auto with_pagers_ram(mmgp_allocator* allocator, Body body) {
  try {
    return body();
  } catch (const RamShort&) {
    if (!allocator->pager.release_ram(true)) throw;
    return body();
  }
}

inline mmgp_result fail(mmgp_result result, const char* text) {
  std::snprintf(last_error.data(), last_error.size(), "%s", text);
  return result;
}

inline void check_callback() {
  if (std::exchange(this_thread.callback_failed, false)) throw std::runtime_error(last_error.data());
}

// Wraps a C callback so that it throws if it has called mmgp_fail_callback. A null callback gives an empty function.
template <class Result, class... Parameters>
std::function<Result(Parameters...)> checked_callback(Result (*callback)(Parameters...)) {
  if (!callback) return {};
  return [callback](Parameters... arguments) {
    const Result result = callback(arguments...);
    check_callback();
    return result;
  };
}

template <class Body>
mmgp_result guarded(Body body) {
  try {
    body();
    return MMGP_OK;
  } catch (const OutOfMemory& error) {
    return fail(MMGP_OUT_OF_MEMORY, error.what());
  } catch (const RamShort& error) {
    return fail(MMGP_OUT_OF_RAM, error.what());
  } catch (const std::invalid_argument& error) {
    return fail(MMGP_INVALID_ARGUMENT, error.what());
  } catch (const DriverError& error) {
    if (error.status != Status::kOutOfMemory) return fail(MMGP_FAILED, error.what());
    // There was no room for the context itself.
    std::snprintf(last_error.data(), last_error.size(), "CUDA out of memory. Setting up failed: %s.", error.what());
    return MMGP_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    return fail(MMGP_FAILED, error.what());
  }
}

template <class Body>
mmgp_result with_core(mmgp_allocator* allocator, Body body) {
  if (!allocator) return fail(MMGP_INVALID_ARGUMENT, "the allocator is null");
  if (allocator->orphaned())
    return fail(MMGP_FAILED, "CUDA cannot be used in a child that was forked after it started");
  return guarded([&] { body(allocator->core); });
}

// Keeps the bytes until the calling thread's next call.
mmgp_bytes hand_over(std::string bytes);

inline bool is_capturing(Driver& driver, int device, StreamHandle stream) {
  bool capturing = false;
  check(driver, driver.is_capturing(device, stream, &capturing), "tell whether a stream is capturing");
  return capturing;
}

inline StreamRef from_c(mmgp_stream stream) {
  return {stream.device, StreamHandle{stream.handle}, stream.permanent != 0};
}

inline PoolId from_c(mmgp_pool pool) { return PoolId::named(pool.first, pool.second); }

inline mmgp_receipt to_c(const AllocResult& from) {
  return {raw(from.address), from.size, from.allocated, from.reserved, from.device, from.plain ? 1 : 0};
}

inline mmgp_stat to_c(const Stat& stat) { return {stat.current, stat.peak, stat.added, stat.removed}; }

}  // namespace mmgp::api
