#include "components/vmm_alloc/ledger/origins.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <tuple>

namespace mmgp {
namespace {

constexpr int kMostFramesRead = 512;
constexpr std::size_t kMostFramesKept = 96;

std::atomic<std::uint32_t> present_epoch{0};

// Returns the epoch in which a module at this address last died. Addresses may share an entry, which only causes an
// origin to be recorded again.
std::atomic<std::uint32_t>& last_death(std::uint64_t module) {
  static std::array<std::atomic<std::uint32_t>, 1 << 16> epochs;
  return epochs[python::mix(0, module) % epochs.size()];
}

std::uint64_t with_module(std::uint64_t hash, python::Object module) {
  const std::uint64_t address = python::number(module);
  return python::mix(hash, address + python::number(python::type_of(module)) + python::mix(0, last_death(address)));
}

}  // namespace

std::uint32_t Origins::note_deaths(const std::uint64_t* modules, std::size_t count) {
  const std::uint32_t epoch = ++present_epoch;
  for (std::size_t index = 0; index < count; ++index) last_death(modules[index]) = epoch;
  return epoch;
}

Origins::CallerKey Origins::key_of_caller() {
  CallerKey key{python::mix(0, tag)};
  const python::Layout* known = layout.load(std::memory_order_acquire);
  if (!known) return key;
  python::Walk walk(*known);
  python::Frame frame{};
  for (int depth = 0; depth < kMostFramesRead && walk.next(&frame); ++depth) {
    key.stack = python::mix(key.stack, walk.fingerprint(frame));
    if (!frame.module) continue;
    if (!key.inner) std::tie(key.inner, key.stack) = std::pair(frame.module, key.stack + 1);
    key.outer = frame.module;
  }
  // An origin keeps only these two modules.
  if (key.inner) key.hash = with_module(with_module(key.hash, key.inner), key.outer);
  key.hash = python::mix(key.hash, key.stack);
  return key;
}

std::string Origins::line_of_caller(const std::vector<std::string>& outside) {
  const python::Layout* known = layout.load(std::memory_order_acquire);
  if (!known) return {};
  python::Walk walk(*known);
  python::Frame frame{};
  for (int depth = 0; depth < kMostFramesRead && walk.next(&frame); ++depth) {
    const std::string file = walk.file_of(frame);
    const auto holds_file = [&](const std::string& folder) { return file.rfind(folder, 0) == 0; };
    if (walk.line_of(frame) > 0 && std::none_of(outside.begin(), outside.end(), holds_file)) {
      return file + ':' + std::to_string(walk.line_of(frame));
    }
  }
  return {};
}

template <class Make>
OriginId Origins::find_or_add(std::uint64_t key, std::size_t capacity, Make make) {
  auto& [recent_key, recent_id] = recent_[key % recent_.size()];
  if (recent_key == key && recent_id != kOverflow) return recent_id;
  if (const auto found = by_key_.find(key); found != by_key_.end()) return recent_key = key, recent_id = found->second;
  if (origins_.size() >= capacity) return kOverflow;
  origins_.push_back(make());
  return by_key_[key] = static_cast<OriginId>(origins_.size() - 1);
}

template <class Make>
std::uint32_t Origins::text_for(std::uint64_t key, Make make) {
  if (const auto found = known_texts_.find(key); found != known_texts_.end()) return found->second;
  texts_.push_back(make());
  return known_texts_[key] = static_cast<std::uint32_t>(texts_.size() - 1);
}

OriginId Origins::of_caller(const CallerKey& key, Role role, std::size_t capacity) {
  return find_or_add(key.hash + static_cast<std::uint64_t>(role), capacity, [&] {
    auto known = known_stacks_.find(key.stack);
    if (known == known_stacks_.end()) known = known_stacks_.emplace(key.stack, read_callers_stack()).first;
    Origin origin{known->second.number, present_epoch, tag, role};
    if (key.inner) std::tie(origin.inner, origin.outer) = std::pair(module_at(key.inner), module_at(key.outer));
    origin.inner_frame = known->second.inner_frame;
    return origin;
  });
}

OriginId Origins::variant_of(OriginId base, Role role, python::Object inner, python::Object outer) {
  Origin origin = origins_[base];
  if (!inner && origin.role == role) return base;
  // The key leaves out `base` and its role, so that a variant of a variant is no new origin.
  std::uint64_t key =
      python::mix(python::mix(1, std::uint64_t{origin.stack} << 8 | static_cast<std::uint64_t>(role)), origin.tag);
  key = inner ? with_module(with_module(key, inner), outer)
              : python::mix(python::mix(key, origin.inner.address + origin.epoch),
                            origin.outer.address + origin.inner.type);
  const OriginId found = find_or_add(key, kCapacity, [&] {
    if (inner) origin = {origin.stack, present_epoch, origin.tag, role, module_at(inner), module_at(outer)};
    origin.role = role;
    return origin;
  });
  return found == kOverflow ? base : found;
}

Origins::Description Origins::describe(OriginId id) const {
  const auto& [stack, epoch, own_tag, role, inner, outer, inner_frame] = origins_.at(id);
  return {own_tag,    epoch,       static_cast<std::uint64_t>(role),
          stack,      inner_frame, inner.address,
          inner.type, inner.name,  outer.address,
          outer.type, outer.name};
}

std::string Origins::describe_stack(std::uint32_t stack) const {
  std::string fields;
  for (const std::uint32_t frame : stacks_.at(stack)) fields += texts_[frame] + '\0';
  return fields;
}

Origins::KnownStack Origins::read_callers_stack() {
  std::vector<std::uint32_t> frames;
  std::optional<std::size_t> inner_frame;
  if (const python::Layout* known = layout.load(std::memory_order_acquire)) {
    python::Walk walk(*known);
    python::Frame frame{};
    for (int depth = 0; depth < kMostFramesRead && frames.size() < kMostFramesKept && walk.next(&frame); ++depth) {
      if (frame.module && !inner_frame) inner_frame = frames.size();
      const std::uint32_t text = text_for(walk.fingerprint(frame), [&] {
        const int line = walk.line_of(frame);  // The interpreter's shims have no line.
        return line > 0 ? walk.file_of(frame) + '\0' + walk.name_of(frame) + '\0' + std::to_string(line) : "";
      });
      if (!texts_[text].empty()) frames.push_back(text);
    }
  }
  const KnownStack stack{static_cast<std::uint32_t>(stacks_.size()),
                         static_cast<std::uint32_t>(inner_frame.value_or(frames.size()))};
  stacks_.push_back(std::move(frames));
  return stack;
}

Origins::Module Origins::module_at(python::Object module) {
  const python::Object type = python::type_of(module);
  const std::string_view name = python::name_of_type(type);
  return {python::number(module), python::number(type),
          text_for(std::hash<std::string_view>{}(name), [&] { return std::string(name); })};
}

}  // namespace mmgp
