// What a framework tells the pager of its operators, and what the pager remembers of each thread.
#pragma once

#include "components/vmm_alloc/paging/transfer/storage.h"

namespace mmgp::paging {

// These four types are described in api/vmm_alloc.h.
enum class OperatorKind { kComputes, kPassesOnce, kCopies, kTakesAddress };
enum class Claim { kNone, kBrief, kCollective, kCompares, kGlances, kForGood };

struct Operator {
  std::uint32_t key = 0;
  OperatorKind kind = OperatorKind::kComputes;
};

struct Operand {
  static constexpr std::uint32_t kWrites = 1;
  static constexpr std::uint32_t kInPlace = 2;
  static constexpr std::uint32_t kResult = 4;

  void* key;
  std::uint32_t slot;
  std::uint32_t flags;
};

// One thread's state. Only that thread uses it, and what concerns storages only under the pager's lock.
struct Caller {
  static constexpr std::uint64_t kProgressOfAnOperator = 128;

  // A storage that the present operator uses.
  struct Open {
    std::shared_ptr<Storage> storage;
    std::shared_ptr<void> owner;
    std::uint32_t slot;
    bool is_predicted;  // This use counts in the forecast.
    bool writes;
    bool is_retained = false;
  };
  // A block that the thread has just allocated. Only such a block can be known to have had no other user.
  struct Fresh {
    Address address;
    Bytes size;
    StreamRef stream;
    bool is_spilled;
    bool is_in_operator;
  };
  struct Hold {
    std::shared_ptr<Storage> storage;
    std::uint64_t until;  // The thread's progress at which it ends.
  };
  // The present operator's part on one device.
  struct Visit {
    StreamRef stream;
    std::uint64_t number;
    Bytes inputs = 0;
    bool has_started = false;
    std::uint64_t waits = 0;
    std::optional<Stopwatch::Span> sample{};
    std::optional<Stopwatch::Span> recorded{};
    std::array<std::uint64_t, 2> noted{};  // For the recording: the CPU's nanoseconds, and whether the GPU was idle.
  };

  bool is_in_operator = false;
  bool has_allocated = false;
  Operator op;
  std::uint64_t serial = 0;    // The present operator's, among those of all threads, or 0 until it needs one.
  std::uint64_t progress = 0;  // This counts its operators, and the addresses that it has taken.
  Tick skipped = 0;

  Bytes peak = 0;  // The most bytes that were allocated after one of its allocations.
  std::vector<Open> open;
  std::vector<Visit> visits;
  std::vector<Fresh> fresh;
  std::deque<Hold> holds;
};

}  // namespace mmgp::paging
