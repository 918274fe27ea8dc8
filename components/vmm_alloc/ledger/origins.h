// Where allocations come from: a Python stack, the modules that run in it, and the thread's tag.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <unordered_map>
#include <vector>

#include "components/vmm_alloc/ledger/python_stack.h"

namespace mmgp {

using OriginId = std::uint32_t;

// The table of origins. Callers must hold its owner's lock, except where a method says otherwise.
class Origins {
 public:
  static constexpr OriginId kOverflow = 0;   // This stands for every origin that comes after the table is full.
  static constexpr OriginId kInherited = 1;  // This stands for all that the allocator before mmgp allocated.
  static constexpr std::size_t kCapacity = 1 << 17;

  // While the layout is null, which is the default, no stack is read. A layout must never be freed.
  static inline std::atomic<const python::Layout*> layout{nullptr};
  static inline thread_local std::uint64_t tag = 0;

  // These modules have died, so others may get their addresses. Returns the epoch that begins. It needs no lock.
  static std::uint32_t note_deaths(const std::uint64_t* modules, std::size_t count);
  // Returns a hash of the calling thread's origin. It needs no lock.
  static std::uint64_t key_of_caller();
  // Returns `file:line` of the calling thread's innermost frame outside these folders, or nothing. It needs no lock.
  static std::string line_of_caller(const std::vector<std::string>& outside);
  OriginId find_or_add(std::uint64_t key);

  // Returns fields that each end in a null byte: the tag; the epoch; the address, class's address and class's name of
  // the innermost module, and then of the outermost; and each frame's file, function and line, from the innermost.
  std::string describe(OriginId id) const;

 private:
  struct Module {
    std::uint64_t address = 0;
    std::uint64_t type = 0;
    std::uint32_t name = 0;
  };
  struct Origin {
    std::uint64_t tag = 0;
    std::uint32_t epoch = 0;
    Module inner, outer;
    std::vector<std::uint32_t> frames;
  };

  Origin of_caller();
  std::uint32_t keep(std::string text);

  std::unordered_map<std::uint64_t, OriginId> by_key_;
  std::array<std::pair<std::uint64_t, OriginId>, 1024> recent_{};  // This is a quicker copy of a part of `by_key_`.
  std::vector<Origin> origins_{2};
  std::vector<std::string> texts_{1};  // These are the texts of frames and the names of classes. The first is empty.
  // This maps a frame's fingerprint, or the hash of a class's name, to its index in `texts_`.
  std::unordered_map<std::uint64_t, std::uint32_t> known_texts_;
};

}  // namespace mmgp
