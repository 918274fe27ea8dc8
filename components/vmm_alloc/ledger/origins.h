// Where allocations come from: a Python stack, the modules that run in it, the thread's tag, and a role.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <unordered_map>
#include <vector>

#include "components/vmm_alloc/ledger/python_stack.h"

namespace mmgp {

using OriginId = std::uint32_t;

// See mmgp_role in api/ledger.h.
enum class Role : std::uint32_t { kUnknown, kWeight, kGradient, kOptimizerState, kActivation, kBackward };

// The table of origins. Callers must hold its owner's lock, except where a method says otherwise.
class Origins {
 public:
  static constexpr OriginId kOverflow = 0;   // This stands for every origin that comes after the table is full.
  static constexpr OriginId kInherited = 1;  // This stands for all that the allocator before mmgp allocated.
  static constexpr OriginId kUnseen = 2;     // This stands for allocations whose stacks were not read.
  static constexpr std::size_t kCapacity = 1 << 19;

  // It is valid while the thread that it describes stays in native code.
  struct CallerKey {
    std::uint64_t hash;
    std::uint64_t stack = 0;  // This hashes the frames alone, with the depth of the innermost module.
    python::Object inner = nullptr, outer = nullptr;
  };

  // See mmgp_origin in api/ledger.h.
  struct Description {
    std::uint64_t tag, epoch, role, stack, inner_frame;
    std::uint64_t inner, inner_class, inner_name, outer, outer_class, outer_name;
  };

  // While the layout is null, which is the default, no stack is read. A layout must never be freed.
  static inline std::atomic<const python::Layout*> layout{nullptr};
  static inline thread_local std::uint64_t tag = 0;

  // These modules have died, so others may get their addresses. Returns the epoch that begins. It needs no lock.
  static std::uint32_t note_deaths(const std::uint64_t* modules, std::size_t count);
  // Hashes the calling thread's stack, modules and tag. It needs no lock.
  static CallerKey key_of_caller();
  // Returns `file:line` of the calling thread's innermost frame outside these folders, or nothing. It needs no lock.
  static std::string line_of_caller(const std::vector<std::string>& outside);

  // Returns the calling thread's origin. It is kOverflow if that is new and the table has `capacity` origins already.
  OriginId of_caller(const CallerKey& key, Role role, std::size_t capacity = kCapacity);
  // Returns the origin that is like `base` but for its role and, unless they are null, its modules, which must be
  // alive. It is `base` itself if the table is full.
  OriginId variant_of(OriginId base, Role role, python::Object inner = nullptr, python::Object outer = nullptr);

  std::size_t size() const { return origins_.size(); }
  Role role_of(OriginId id) const { return origins_[id].role; }
  Description describe(OriginId id) const;
  const std::string& class_name(std::uint32_t number) const { return texts_.at(number); }
  // Returns each frame's file, function and line, from the innermost, as fields that each end in a null byte. The first
  // three stacks are empty, and belong to the three constants above.
  std::string describe_stack(std::uint32_t stack) const;

 private:
  struct Module {
    std::uint64_t address = 0;
    std::uint64_t type = 0;
    std::uint32_t name = 0;
  };
  struct Origin {
    std::uint32_t stack = 0;
    std::uint32_t epoch = 0;
    std::uint64_t tag = 0;
    Role role = Role::kUnknown;
    Module inner{}, outer{};
    std::uint32_t inner_frame = 0;
  };

  struct KnownStack {
    std::uint32_t number, inner_frame;
  };

  template <class Make>
  OriginId find_or_add(std::uint64_t key, std::size_t capacity, Make make);
  KnownStack read_callers_stack();
  Module module_at(python::Object module);
  template <class Make>
  std::uint32_t text_for(std::uint64_t key, Make make);

  std::unordered_map<std::uint64_t, OriginId> by_key_;
  std::array<std::pair<std::uint64_t, OriginId>, 4096> recent_{};  // This is a quicker copy of a part of `by_key_`.
  std::vector<Origin> origins_{{kOverflow}, {kInherited}, {kUnseen}};
  // A model's repeated blocks have the same stacks, so each stack is kept once, as indices in `texts_`.
  std::vector<std::vector<std::uint32_t>> stacks_{origins_.size()};
  std::unordered_map<std::uint64_t, KnownStack> known_stacks_;
  std::vector<std::string> texts_{1};  // These are the texts of frames and the names of classes. The first is empty.
  // This maps a frame's fingerprint, or the hash of a class's name, to its index in `texts_`.
  std::unordered_map<std::uint64_t, std::uint32_t> known_texts_;
};

}  // namespace mmgp
