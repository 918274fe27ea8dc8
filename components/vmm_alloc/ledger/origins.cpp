#include "components/vmm_alloc/ledger/origins.h"

#include <algorithm>
#include <array>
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
  CallerKey key{python::mix(0, tag), false};
  const python::Layout* known = layout.load(std::memory_order_acquire);
  if (!known) return key;
  python::Walk walk(*known);
  python::Frame frame{};
  python::Object last_module = nullptr;
  for (int depth = 0; depth < kMostFramesRead && walk.next(&frame); ++depth) {
    key.hash = python::mix(key.hash, walk.fingerprint(frame));
    if (frame.module && frame.module != last_module) key = {with_module(key.hash, last_module = frame.module), true};
  }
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

OriginId Origins::of_caller(std::uint64_t hash, Role role, std::size_t capacity) {
  return find_or_add(hash + static_cast<std::uint64_t>(role), capacity, [&] { return read_caller(role); });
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

std::string Origins::describe(OriginId id) const {
  const Origin& origin = origins_.at(id);
  std::string fields = std::to_string(origin.tag) + '\0';
  for (const std::uint32_t number :
       {origin.epoch, static_cast<std::uint32_t>(origin.role), origin.stack, origin.inner_frame}) {
    fields += std::to_string(number) + '\0';
  }
  for (const Module& module : {origin.inner, origin.outer}) {
    fields += std::to_string(module.address) + '\0' + std::to_string(module.type) + '\0' + texts_[module.name] + '\0';
  }
  return fields;
}

std::string Origins::describe_stack(std::uint32_t stack) const {
  std::string fields;
  for (const std::uint32_t frame : stacks_.at(stack)) fields += texts_[frame] + '\0';
  return fields;
}

Origins::Origin Origins::read_caller(Role role) {
  Origin origin{0, present_epoch, tag, role};
  std::vector<std::uint32_t> frames;
  std::uint64_t hash = 0;
  if (const python::Layout* known = layout.load(std::memory_order_acquire)) {
    python::Walk walk(*known);
    python::Frame frame{};
    python::Object inner = nullptr;
    python::Object outer = nullptr;
    for (int depth = 0; depth < kMostFramesRead && walk.next(&frame); ++depth) {
      if (frame.module) outer = frame.module;
      if (!inner)
        std::tie(inner, origin.inner_frame) = std::pair(frame.module, static_cast<std::uint32_t>(frames.size()));
      if (frames.size() == kMostFramesKept) continue;
      const std::uint32_t text = text_for(walk.fingerprint(frame), [&] {
        const int line = walk.line_of(frame);  // The interpreter's shims have no line.
        return line > 0 ? walk.file_of(frame) + '\0' + walk.name_of(frame) + '\0' + std::to_string(line) : "";
      });
      if (!texts_[text].empty()) hash = python::mix(hash, frames.emplace_back(text));
    }
    if (inner) std::tie(origin.inner, origin.outer) = std::pair(module_at(inner), module_at(outer));
  }
  if (known_stacks_.count(hash) == 0) {
    stacks_.push_back(std::move(frames));
    known_stacks_[hash] = static_cast<std::uint32_t>(stacks_.size() - 1);
  }
  origin.stack = known_stacks_[hash];
  return origin;
}

Origins::Module Origins::module_at(python::Object module) {
  const python::Object type = python::type_of(module);
  const std::string_view name = python::name_of_type(type);
  return {python::number(module), python::number(type),
          text_for(std::hash<std::string_view>{}(name), [&] { return std::string(name); })};
}

}  // namespace mmgp
